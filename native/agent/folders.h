/* Makes and removes whole trees of folders. */
#pragma once

#include <sys/types.h>

/* Returns 0 or an errno. */
int make_parents(const char *path, uid_t uid, gid_t gid);
/* Returns 0, or -1 and sets errno. Follows no link. */
int remove_tree(const char *path);
