/* A growing queue of bytes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct buffer {
  uint8_t *memory;
  size_t start;
  size_t length;
  size_t capacity;
};

static inline uint8_t *buffer_data(const struct buffer *buffer) { return buffer->memory + buffer->start; }
/* Makes room after the end and returns it. The caller adds what it used to `length`. */
uint8_t *buffer_reserve(struct buffer *buffer, size_t bytes);
void buffer_append(struct buffer *buffer, const void *data, size_t bytes);
void buffer_consume(struct buffer *buffer, size_t bytes);
void buffer_free(struct buffer *buffer);
