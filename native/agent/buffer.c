#include "buffer.h"

#include <stdlib.h>
#include <string.h>

#include "die.h"

uint8_t *buffer_reserve(struct buffer *buffer, size_t bytes) {
  if (buffer->memory && buffer->start + buffer->length + bytes <= buffer->capacity) {
    return buffer_data(buffer) + buffer->length;
  }
  if (buffer->memory && buffer->start > 0) memmove(buffer->memory, buffer_data(buffer), buffer->length);
  buffer->start = 0;
  /* Twice what is held, so that a queue which is filled and emptied in turn is seldom moved. */
  size_t wanted = 2 * buffer->length + bytes + 64;
  if (wanted > buffer->capacity) {
    buffer->memory = realloc(buffer->memory, wanted);
    if (!buffer->memory) die("allocate memory");
    buffer->capacity = wanted;
  }
  return buffer->memory + buffer->length;
}

void buffer_append(struct buffer *buffer, const void *data, size_t bytes) {
  if (bytes == 0) return;
  memcpy(buffer_reserve(buffer, bytes), data, bytes);
  buffer->length += bytes;
}

void buffer_consume(struct buffer *buffer, size_t bytes) {
  buffer->length -= bytes;
  buffer->start = buffer->length == 0 ? 0 : buffer->start + bytes;
}

void buffer_free(struct buffer *buffer) {
  free(buffer->memory);
  *buffer = (struct buffer){0};
}
