#include "loop.h"

#include <limits.h>
#include <time.h>

#include "protocol.h"

#define MAX_WAITS (3 * MAX_PROCESSES + 2 * MAX_HANDLES + 8)

static struct pollfd waits[MAX_WAITS];
static struct {
  on_ready *callback;
  void *context;
} waiters[MAX_WAITS];
static nfds_t wait_count;
static uint64_t wake_time = UINT64_MAX;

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

static int poll_timeout_ms(void) {
  if (wake_time == UINT64_MAX) return -1;
  uint64_t now = monotonic_ms();
  if (wake_time <= now) return 0;
  return wake_time - now > INT_MAX ? INT_MAX : (int)(wake_time - now);
}

void loop_finish_turn(void) {
  if (poll(waits, wait_count, poll_timeout_ms()) >= 0) {
    for (nfds_t i = 0; i < wait_count; i++) {
      if (waits[i].revents) waiters[i].callback(waiters[i].context);
    }
  }
  wait_count = 0;
  wake_time = UINT64_MAX;
}
