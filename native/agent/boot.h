/* Takes the guest from the initramfs to its own root, and freshens it after each restore. */
#pragma once

#include "protocol.h"

void boot(void);
handler handle_restored;
