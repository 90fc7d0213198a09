#include "pending_write.h"

#include <errno.h>
#include <unistd.h>

#include "link.h"
#include "protocol.h"

/* Returns 0 when all is written, EAGAIN when the reader is behind, or another errno. */
static int write_some(int fd, const uint8_t *data, size_t bytes, size_t *written) {
  for (*written = 0; *written < bytes;) {
    ssize_t result = write(fd, data + *written, bytes - *written);
    if (result < 0) return errno;
    if (result == 0) return EIO;
    *written += (size_t)result;
  }
  return 0;
}

int pending_write_start(struct pending_write *pending, int fd, uint32_t request_id, const uint8_t *data, size_t bytes) {
  if (pending->request_id) return EBUSY;
  size_t written;
  int error = write_some(fd, data, bytes, &written);
  if (error != EAGAIN) return error;
  pending->request_id = request_id;
  buffer_append(&pending->rest, data + written, bytes - written);
  return REPLY_LATER;
}

void pending_write_continue(struct pending_write *pending, int fd) {
  if (!pending->request_id) return;
  size_t written;
  int error = write_some(fd, buffer_data(&pending->rest), pending->rest.length, &written);
  buffer_consume(&pending->rest, written);
  if (error != EAGAIN) pending_write_finish(pending, error);
}

void pending_write_finish(struct pending_write *pending, int error) {
  if (pending->request_id) link_reply(pending->request_id, error, NULL);
  pending->request_id = 0;
  buffer_free(&pending->rest);
}
