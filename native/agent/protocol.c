#include "protocol.h"

#include <string.h>

void put_u32(struct buffer *buffer, uint32_t value) { buffer_append(buffer, &value, sizeof value); }
void put_u64(struct buffer *buffer, uint64_t value) { buffer_append(buffer, &value, sizeof value); }

void put_bytes(struct buffer *buffer, const void *data, size_t bytes) {
  put_u32(buffer, (uint32_t)bytes);
  buffer_append(buffer, data, bytes);
}

void put_text(struct buffer *buffer, const char *text) { put_bytes(buffer, text, strlen(text) + 1); }

static const uint8_t *take(struct request *request, size_t bytes) {
  if (bytes > (size_t)(request->end - request->next)) {
    request->malformed = true;
    return NULL;
  }
  request->next += bytes;
  return request->next - bytes;
}

uint32_t take_u32(struct request *request) {
  uint32_t value = 0;
  const uint8_t *field = take(request, sizeof value);
  if (field) memcpy(&value, field, sizeof value);
  return value;
}

uint64_t take_u64(struct request *request) {
  uint64_t low = take_u32(request);
  return low | (uint64_t)take_u32(request) << 32;
}

const uint8_t *take_bytes(struct request *request, size_t *bytes) {
  *bytes = take_u32(request);
  const uint8_t *field = take(request, *bytes);
  if (field) return field;
  *bytes = 0;
  return (const uint8_t *)"";
}

const char *take_text(struct request *request) {
  size_t bytes;
  const char *text = (const char *)take_bytes(request, &bytes);
  if (bytes > 0 && strnlen(text, bytes) == bytes - 1) return text;
  request->malformed = true;
  return "";
}
