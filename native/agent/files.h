/* Calls on paths. All of them run as root; the host says who owns what they make. */
#pragma once

#include "protocol.h"

handler handle_stat;
handler handle_read_directory;
handler handle_make_directory;
handler handle_rename;
handler handle_remove;
handler handle_set_attributes;
handler handle_set_mode;
handler handle_disk_usage;
handler handle_sync;
