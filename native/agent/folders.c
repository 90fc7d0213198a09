#include "folders.h"

#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_OPEN_FOLDERS 32

int make_parents(const char *path, uid_t uid, gid_t gid) {
  char parent[PATH_MAX];
  if (snprintf(parent, sizeof parent, "%s", path) >= (int)sizeof parent) return errno = ENAMETOOLONG;
  for (char *slash = parent; *slash && (slash = strchr(slash + 1, '/'));) {
    *slash = '\0';
    if (mkdir(parent, 0755) == 0 ? chown(parent, uid, gid) < 0 : errno != EEXIST) return errno;
    *slash = '/';
  }
  return 0;
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *place) {
  (void)status, (void)kind, (void)place;
  return remove(path) < 0 && errno != ENOENT ? -1 : 0;
}

int remove_tree(const char *path) { return nftw(path, remove_one, MAX_OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS); }
