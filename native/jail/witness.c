/*
 * A VMM's parent: it keeps the end of what the VMM says, and how it ended. A worker cannot do that, because it may die
 * first, and Firecracker 1.16.1 deadlocks when it logs to a pipe that has no reader.
 */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "jail.h"

#define KEPT_BYTES 3000
/* One pipeful in each rest bounds what a guest that never stops talking can cost outside its own limits. */
#define READ_BYTES 65536
#define REST_US 10000
#define STREAMS 2

struct tail {
  size_t length;
  char bytes[KEPT_BYTES + READ_BYTES];
};

/* Gives false at the end of the stream. */
static int keep_tail(int from, struct tail *tail, int file) {
  ssize_t count = read(from, tail->bytes + tail->length, READ_BYTES);
  if (count <= 0) return count < 0 && errno == EINTR;
  tail->length += (size_t)count;
  if (tail->length > KEPT_BYTES) {
    memmove(tail->bytes, tail->bytes + tail->length - KEPT_BYTES, KEPT_BYTES);
    tail->length = KEPT_BYTES;
  }
  /* A full disk only loses words. */
  ssize_t written = pwrite(file, tail->bytes, tail->length, 0);
  (void)written;
  return 1;
}

_Noreturn static void watch(pid_t vmm, struct pollfd *streams, int ending) {
  static struct tail tails[STREAMS];
  while (streams[0].fd >= 0 || streams[1].fd >= 0) {
    if (poll(streams, STREAMS, -1) < 0 && errno != EINTR) die("listen to", "the VMM");
    int has_heard = 0;
    for (int i = 0; i < STREAMS; i++) {
      if (!streams[i].revents) continue;
      if (keep_tail(streams[i].fd, &tails[i], STDOUT_FILENO + i)) has_heard = 1;
      else streams[i].fd = -1;
    }
    if (has_heard) usleep(REST_US);
  }
  int status;
  while (waitpid(vmm, &status, 0) < 0) {
    if (errno != EINTR) die("wait for", "the VMM");
  }
  if (WIFSIGNALED(status)) dprintf(ending, "signal %d", WTERMSIG(status));
  else dprintf(ending, "status %d", WEXITSTATUS(status));
  _exit(0);
}

/* Open for reading too, and non-blocking: even with the witness killed, a write neither raises SIGPIPE nor waits. */
static void speak_into(const int ends[2], int stream) {
  char path[32];
  snprintf(path, sizeof path, "/proc/self/fd/%d", ends[1]);
  int both = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
  if (both < 0 || dup2(both, stream) < 0) die("open", "a pipe");
  close(both);
  close(ends[0]);
  close(ends[1]);
}

void leave_witness(void) {
  int pipes[STREAMS][2], ending = open("ending", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (ending < 0) die("write", "ending");
  if (pipe(pipes[0]) < 0 || pipe(pipes[1]) < 0) die("make", "a pipe");
  pid_t vmm = fork();
  if (vmm < 0) die("start", "a process");
  if (vmm == 0) {
    close(ending);
    for (int i = 0; i < STREAMS; i++) speak_into(pipes[i], STDOUT_FILENO + i);
    return;
  }
  struct pollfd streams[STREAMS];
  for (int i = 0; i < STREAMS; i++) {
    close(pipes[i][1]);
    streams[i] = (struct pollfd){.fd = pipes[i][0], .events = POLLIN};
  }
  drop_rights(own_user());
  watch(vmm, streams, ending);
}
