#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <time.h>
#include <unistd.h>

#include "agent.h"

#define MAX_WAITS (3 * MAX_PROCESSES + 2 * MAX_HANDLES + 8)

static struct pollfd waits[MAX_WAITS];
static struct {
  on_ready *callback;
  void *context;
} waiters[MAX_WAITS];
static nfds_t wait_count;
static uint64_t wake_time;
static int child_signals;

static handler *const handlers[] = {
    [OP_RESTORED] = handle_restored,
    [OP_FIND_USER] = handle_find_user,
    [OP_SPAWN] = handle_spawn,
    [OP_LIST_PROCESSES] = handle_list_processes,
    [OP_READ_OUTPUT] = handle_read_output,
    [OP_WRITE_INPUT] = handle_write_input,
    [OP_CLOSE_INPUT] = handle_close_input,
    [OP_SIGNAL] = handle_signal,
    [OP_RESIZE] = handle_resize,
    [OP_OPEN] = handle_open,
    [OP_READ] = handle_read,
    [OP_WRITE] = handle_write,
    [OP_CLOSE] = handle_close,
    [OP_STAT] = handle_stat,
    [OP_READ_DIRECTORY] = handle_read_directory,
    [OP_MAKE_DIRECTORY] = handle_make_directory,
    [OP_RENAME] = handle_rename,
    [OP_REMOVE] = handle_remove,
    [OP_SET_ATTRIBUTES] = handle_set_attributes,
    [OP_CONNECT] = handle_connect,
    [OP_SHUTDOWN] = handle_shutdown,
    [OP_OPEN_WATCHER] = handle_open_watcher,
    [OP_ADD_WATCH] = handle_add_watch,
    [OP_DISK_USAGE] = handle_disk_usage,
    [OP_SYNC] = handle_sync,
    [OP_BECOME_CONTAINER] = handle_become_container,
    [OP_SET_MODE] = handle_set_mode,
};

void die(const char *action) {
  fprintf(stderr, "coppice agent: cannot %s: %s\n", action, strerror(errno));
  _exit(EXIT_FAILURE);
}

uint64_t monotonic_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

void wait_for(int fd, short events, on_ready *callback, void *context) {
  waits[wait_count] = (struct pollfd){.fd = fd, .events = events};
  waiters[wait_count].callback = callback;
  waiters[wait_count++].context = context;
}

void wake_at(uint64_t time) {
  if (time < wake_time) wake_time = time;
}

void handle_request(uint32_t operation, struct request *request) {
  static struct buffer reply;
  buffer_consume(&reply, reply.length);
  bool known = operation < sizeof handlers / sizeof *handlers && handlers[operation];
  int result = known ? handlers[operation](request, &reply) : ENOSYS;
  if (result != REPLY_LATER) link_reply(request->id, result, &reply);
}

void forget_session(void) {
  processes_forget_session();
  handles_forget_session();
}

static void on_child_signal(void *unused) {
  (void)unused;
  struct signalfd_siginfo signal;
  while (read(child_signals, &signal, sizeof signal) > 0) continue;
  processes_reap();
}

static int poll_timeout_ms(void) {
  if (wake_time == UINT64_MAX) return -1;
  uint64_t now = monotonic_ms();
  if (wake_time <= now) return 0;
  return wake_time - now > INT_MAX ? INT_MAX : (int)(wake_time - now);
}

int main(void) {
  boot();
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGCHLD);
  child_signals = signalfd(-1, &blocked, SFD_NONBLOCK | SFD_CLOEXEC);
  if (child_signals < 0) die("watch for child processes");
  sigaddset(&blocked, SIGPIPE);
  sigprocmask(SIG_BLOCK, &blocked, NULL);
  transport_open();

  for (;;) {
    wait_count = 0;
    wake_time = UINT64_MAX;
    wait_for(child_signals, POLLIN, on_child_signal, NULL);
    processes_wait();
    handles_wait();
    /* Last, because a request can close descriptors that earlier callbacks were given. */
    transport_wait(link_flush());
    if (poll(waits, wait_count, poll_timeout_ms()) < 0) continue;
    for (nfds_t i = 0; i < wait_count; i++) {
      if (waits[i].revents) waiters[i].callback(waiters[i].context);
    }
  }
}
