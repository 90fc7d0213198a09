/* Frames, and the reliable session that carries requests and replies. */
#pragma once

#include <stdint.h>

#include "buffer.h"
#include "protocol.h"

struct link_events {
  /* Each request is answered with link_reply, at once or later. */
  void (*on_request)(uint32_t operation, struct request *request);
  /* The host will never read the replies that are still due. */
  void (*on_session_end)(void);
};

void link_open(struct link_events events);
/* Sends what it can, and waits for the stream in this turn of the loop. */
void link_wait(void);
void link_reply(uint32_t id, int error, const struct buffer *reply);
