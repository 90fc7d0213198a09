/* The file system, as calls to the host. */
#pragma once

#include <stdbool.h>

/* Answers the kernel on that open /dev/fuse, until the mount is gone. */
int serve_files(int device, bool is_shared);
