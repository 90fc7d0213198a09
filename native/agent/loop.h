/* The one event loop. In each turn every module says anew what it waits for. */
#pragma once

#include <poll.h>
#include <stdint.h>

typedef void on_ready(void *context);

/* Holds for one turn. A callback may find that its descriptor is no longer ready. */
void wait_for(int fd, short events, on_ready *callback, void *context);
/* Ends this turn no later than that. */
void wake_at(uint64_t monotonic_ms);
/* Sleeps until something is ready, runs its callbacks in the order of `wait_for`, and begins a new turn. */
void loop_finish_turn(void);
uint64_t monotonic_ms(void);
