/*
 * census FOLDER: stops the guest's other processes, and lists all that is in the folder. Only for a throwaway fork.
 * Each entry is "<mode in octal> <uid> <gid> <bytes> <stamp> <path>\0". The stamp differs after any write or replacement,
 * even one that sets the time of modification back.
 */
#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../volume/name.h"

enum { OPEN_FOLDERS = 64 };

/* These differ between any two forks. */
static int is_left_out(const char *path) {
  static const char *const folders[] = {"/proc", "/sys", "/dev", "/run/coppice", "/.coppice/volumes"};
  for (size_t at = 0; at < sizeof folders / sizeof *folders; at++) {
    if (strcmp(path, folders[at]) == 0) return 1;
  }
  return 0;
}

static int print_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
  (void)place;
  if (is_left_out(path)) return FTW_SKIP_SUBTREE;
  if (kind == FTW_NS) return FTW_CONTINUE;
  printf("%o %u %u %lld %llx.%llx.%lx %s%c", status->st_mode, status->st_uid, status->st_gid, (long long)status->st_size,
         (unsigned long long)status->st_ino, (unsigned long long)status->st_ctim.tv_sec,
         (unsigned long)status->st_ctim.tv_nsec, path, 0);
  return FTW_CONTINUE;
}

/* Or the first look at a volume would wait for ever. */
static void wake_volume_servers(void) {
  DIR *processes = opendir("/proc");
  if (!processes) return;
  for (const struct dirent *entry; (entry = readdir(processes));) {
    const pid_t pid = atoi(entry->d_name);
    char text[32];
    snprintf(text, sizeof text, "/proc/%d/comm", pid);
    FILE *name = fopen(text, "re");
    if (!name) continue;
    if (fgets(text, sizeof text, name) && strcmp(text, VOLUME_SERVER_NAME "\n") == 0) kill(pid, SIGCONT);
    fclose(name);
  }
  closedir(processes);
}

int main(int count, char **arguments) {
  /* The guest's agent is process 1, or outside the namespace, and Linux spares it either way. */
  if (count != 2 || getppid() > 1) return 2;
  kill(-1, SIGSTOP);
  wake_volume_servers();
  char folder[PATH_MAX];
  const int is_found = realpath(arguments[1], folder) != NULL;
  if (!is_found && (errno == ENOENT || errno == ENOTDIR)) return 0;
  if (!is_found || nftw(folder, print_entry, OPEN_FOLDERS, FTW_PHYS | FTW_ACTIONRETVAL) < 0 || fflush(stdout) != 0) {
    perror(arguments[1]);
    return 1;
  }
  return 0;
}
