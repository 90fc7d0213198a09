/* A write that is answered once a slow reader has taken all of it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "buffer.h"

struct pending_write {
  uint32_t request_id;
  struct buffer rest;
};

int pending_write_start(struct pending_write *pending, int fd, uint32_t request_id, const uint8_t *data, size_t bytes);
void pending_write_continue(struct pending_write *pending, int fd);
void pending_write_finish(struct pending_write *pending, int error);
