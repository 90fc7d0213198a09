/* Finds a job's processes by descent, since `timeout`, `sudo` and `set -m` all leave the shell's process group. */
#include <dirent.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "keeper.h"

#define MAX_PID (1 << 22)
#define MAX_PASSES 1000

struct process {
  pid_t parent, session;
  uint64_t start_tick;
};

static bool read_line(const char *path, char *line, size_t size) {
  FILE *file = fopen(path, "re");
  if (!file) return false;
  line[fread(line, 1, size - 1, file)] = '\0';
  fclose(file);
  return true;
}

struct moment present_moment(void) {
  struct timespec now;
  clock_gettime(CLOCK_BOOTTIME, &now);
  uint64_t ticks_a_second = (uint64_t)sysconf(_SC_CLK_TCK);
  struct moment moment = {(uint64_t)now.tv_sec * ticks_a_second + (uint64_t)now.tv_nsec * ticks_a_second / 1000000000, 0};
  char line[128];
  if (read_line("/proc/loadavg", line, sizeof line)) sscanf(line, "%*s %*s %*s %*s %d", &moment.last_pid);
  return moment;
}

static bool read_process(pid_t pid, struct process *process) {
  char path[32], line[1024];
  snprintf(path, sizeof path, "/proc/%d/stat", pid);
  /* The name before this bracket may hold anything. */
  const char *fields = read_line(path, line, sizeof line) ? strrchr(line, ')') : NULL;
  return fields && sscanf(fields, ") %*s %d %*s %d %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %" SCNu64,
                          &process->parent, &process->session, &process->start_tick) == 3;
}

static bool is_doomed[MAX_PID];
static pid_t highest_doomed;

/* Stopped first, so that none starts another or loses its parent meanwhile. */
static void doom(pid_t pid) {
  is_doomed[pid] = true;
  if (pid > highest_doomed) highest_doomed = pid;
  kill(pid, SIGSTOP);
}

static bool doom_more(struct moment since) {
  bool has_found = false;
  DIR *all = opendir("/proc");
  for (struct dirent *entry; all && (entry = readdir(all));) {
    struct process process;
    pid_t pid = atoi(entry->d_name);
    if (pid <= 1 || pid >= MAX_PID || is_doomed[pid] || !read_process(pid, &process)) continue;
    bool is_new = process.start_tick > since.tick || (process.start_tick == since.tick && pid > since.last_pid);
    bool is_orphan_of_job = process.parent == 1 && is_doomed[process.session];
    if (!is_new || !(is_doomed[process.parent] || is_orphan_of_job)) continue;
    doom(pid);
    has_found = true;
  }
  if (all) closedir(all);
  return has_found;
}

void kill_job(pid_t shell, struct moment since) {
  if (shell <= 1 || shell >= MAX_PID) return;
  doom(shell);
  for (int pass = 0; pass < MAX_PASSES && doom_more(since); pass++) continue;
  for (pid_t pid = 2; pid <= highest_doomed; pid++) {
    if (is_doomed[pid]) kill(pid, SIGKILL);
  }
}
