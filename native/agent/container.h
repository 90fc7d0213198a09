/* Makes the guest look, from inside, as a container of Docker's does. */
#pragma once

#include <stdbool.h>

#include "protocol.h"

extern bool is_container;
handler handle_become_container;
/* In a process that has namespaces of its own: gives it the mounts and the capabilities of a Dockerfile's RUN. */
int isolate(void);
