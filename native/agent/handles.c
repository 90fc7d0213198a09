#include "handles.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "folders.h"
#include "link.h"
#include "loop.h"
#include "pending_write.h"

enum open_mode { OPEN_READ = 0, OPEN_WRITE = 1 };

struct handle {
  bool in_use;
  int fd;
  uint32_t reader_id, read_bytes, connector_id;
  struct pending_write writer;
};

static struct handle handles[MAX_HANDLES];
/* One past the highest handle ever used, which keeps an idle loop short. */
static uint32_t handle_limit;

static int add_handle(int fd, struct handle **added) {
  uint32_t number = 0;
  while (number < MAX_HANDLES && handles[number].in_use) number++;
  if (number == MAX_HANDLES) {
    close(fd);
    return EMFILE;
  }
  if (number >= handle_limit) handle_limit = number + 1;
  handles[number] = (struct handle){.in_use = true, .fd = fd};
  *added = &handles[number];
  return 0;
}

static int reply_with_handle(int fd, struct buffer *reply) {
  struct handle *handle;
  int error = add_handle(fd, &handle);
  if (!error) put_u32(reply, (uint32_t)(handle - handles));
  return error;
}

static struct handle *take_handle(struct request *request) {
  uint32_t number = take_u32(request);
  return !request->malformed && number < MAX_HANDLES && handles[number].in_use ? &handles[number] : NULL;
}

static int release(struct handle *handle) {
  if (handle->reader_id) link_reply(handle->reader_id, ECANCELED, NULL);
  pending_write_finish(&handle->writer, ECANCELED);
  int error = close(handle->fd) < 0 ? errno : 0;
  *handle = (struct handle){0};
  return error;
}

static int read_into(struct handle *handle, struct buffer *reply) {
  ssize_t bytes = read(handle->fd, buffer_reserve(reply, handle->read_bytes), handle->read_bytes);
  if (bytes < 0) return errno;
  reply->length += (size_t)bytes;
  return 0;
}

static void on_readable(void *context) {
  static struct buffer reply;
  struct handle *handle = context;
  buffer_consume(&reply, reply.length);
  int error = read_into(handle, &reply);
  if (error == EAGAIN) return;
  link_reply(handle->reader_id, error, &reply);
  handle->reader_id = 0;
}

static void on_writable(void *context) {
  struct handle *handle = context;
  pending_write_continue(&handle->writer, handle->fd);
}

static void on_connected(void *context) {
  struct handle *handle = context;
  int error = 0;
  getsockopt(handle->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
  struct buffer reply = {0};
  put_u32(&reply, (uint32_t)(handle - handles));
  link_reply(handle->connector_id, error, &reply);
  buffer_free(&reply);
  handle->connector_id = 0;
  if (error) release(handle);
}

void handles_wait(void) {
  for (struct handle *handle = handles; handle < handles + handle_limit; handle++) {
    if (handle->reader_id) wait_for(handle->fd, POLLIN, on_readable, handle);
    if (handle->connector_id) wait_for(handle->fd, POLLOUT, on_connected, handle);
    else if (handle->writer.request_id) wait_for(handle->fd, POLLOUT, on_writable, handle);
  }
}

void handles_forget_session(void) {
  for (struct handle *handle = handles; handle < handles + handle_limit; handle++) {
    if (handle->in_use) release(handle);
  }
}

int handle_open(struct request *request, struct buffer *reply) {
  const char *path = take_text(request);
  bool writing = take_u32(request) == OPEN_WRITE;
  uid_t uid = take_u32(request);
  gid_t gid = take_u32(request);
  if (request->malformed) return EPROTO;
  /* Never blocking, or a FIFO would stop the agent. */
  int flags = O_NONBLOCK | O_NOCTTY | O_CLOEXEC | (writing ? O_WRONLY | O_CREAT | O_TRUNC : O_RDONLY);
  int fd = open(path, flags, 0644);
  if (fd < 0 && errno == ENOENT && writing && make_parents(path, uid, gid) == 0) fd = open(path, flags, 0644);
  if (fd < 0) return errno;
  struct stat status;
  int error = fstat(fd, &status) < 0 ? errno : 0;
  if (!error && S_ISDIR(status.st_mode)) error = EISDIR;
  /* Files under /proc and the like have no owner to set. */
  if (!error && writing && S_ISREG(status.st_mode) && fchown(fd, uid, gid) < 0 && errno != EPERM) error = errno;
  if (!error) return reply_with_handle(fd, reply);
  close(fd);
  return error;
}

int handle_read(struct request *request, struct buffer *reply) {
  struct handle *handle = take_handle(request);
  uint32_t bytes = take_u32(request);
  bool may_wait = take_u32(request);
  if (!handle) return EBADF;
  if (request->malformed || bytes == 0 || bytes > MAX_DATA_BYTES) return EPROTO;
  if (handle->reader_id) return EBUSY;
  handle->read_bytes = bytes;
  int error = read_into(handle, reply);
  if (error != EAGAIN || !may_wait) return error;
  handle->reader_id = request->id;
  return REPLY_LATER;
}

int handle_write(struct request *request, struct buffer *reply) {
  (void)reply;
  struct handle *handle = take_handle(request);
  size_t bytes;
  const uint8_t *data = take_bytes(request, &bytes);
  if (!handle) return EBADF;
  if (request->malformed) return EPROTO;
  return pending_write_start(&handle->writer, handle->fd, request->id, data, bytes);
}

int handle_close(struct request *request, struct buffer *reply) {
  (void)reply;
  struct handle *handle = take_handle(request);
  return handle ? release(handle) : EBADF;
}

int handle_connect(struct request *request, struct buffer *reply) {
  (void)reply;
  size_t address_bytes;
  const uint8_t *address = take_bytes(request, &address_bytes);
  in_port_t port = htons((uint16_t)take_u32(request));
  struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = port};
  struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = port};
  bool is_v4 = address_bytes == sizeof v4.sin_addr;
  if (request->malformed || (!is_v4 && address_bytes != sizeof v6.sin6_addr)) return EPROTO;
  memcpy(is_v4 ? (void *)&v4.sin_addr : (void *)&v6.sin6_addr, address, address_bytes);

  int fd = socket(is_v4 ? AF_INET : AF_INET6, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) return errno;
  struct handle *handle;
  int error = add_handle(fd, &handle);
  if (error) return error;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  int result = is_v4 ? connect(fd, (struct sockaddr *)&v4, sizeof v4) : connect(fd, (struct sockaddr *)&v6, sizeof v6);
  if (result < 0 && errno != EINPROGRESS) {
    error = errno;
    release(handle);
    return error;
  }
  handle->connector_id = request->id;
  return REPLY_LATER;
}

int handle_shutdown(struct request *request, struct buffer *reply) {
  (void)reply;
  struct handle *handle = take_handle(request);
  if (!handle) return EBADF;
  return shutdown(handle->fd, SHUT_WR) < 0 ? errno : 0;
}

int handle_open_watcher(struct request *request, struct buffer *reply) {
  (void)request;
  int fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
  return fd < 0 ? errno : reply_with_handle(fd, reply);
}

int handle_add_watch(struct request *request, struct buffer *reply) {
  struct handle *handle = take_handle(request);
  const char *path = take_text(request);
  uint32_t mask = take_u32(request);
  if (!handle) return EBADF;
  if (request->malformed) return EPROTO;
  int watch = inotify_add_watch(handle->fd, path, mask);
  if (watch < 0) return errno;
  put_u32(reply, (uint32_t)watch);
  return 0;
}
