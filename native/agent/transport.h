/* The byte stream to the host, over a serial port or vsock. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct transport_events {
  /* A new stream has replaced the last. Only vsock can tell. */
  void (*on_connected)(void);
  /* It may be possible to read or to write. */
  void (*on_ready)(void);
};

void transport_open(struct transport_events events);
void transport_wait(bool has_output);
/* Both return the bytes moved, which is 0 while no host is connected. */
size_t transport_read(void *into, size_t bytes);
size_t transport_write(const void *from, size_t bytes);
