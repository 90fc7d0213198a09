#include "transport.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#include "die.h"
#include "loop.h"

#define VSOCK_PORT 1024
#define SERIAL_ATTEMPTS 1000

static struct transport_events notify;
static int stream = -1;
static int listener = -1;
/* A serial port with no host polls as ready for ever, so only its changes are waited for. */
static int serial_changes = -1;

static void open_serial_port(void) {
  for (int attempt = 1; stream < 0; attempt++) {
    glob_t ports;
    if (glob("/dev/vport*p1", 0, NULL, &ports) == 0) {
      stream = open(ports.gl_pathv[0], O_RDWR | O_NONBLOCK | O_CLOEXEC);
      globfree(&ports);
    }
    if (stream < 0 && attempt == SERIAL_ATTEMPTS) die("open the serial port");
    if (stream < 0) usleep(10000);
  }
  serial_changes = epoll_create1(EPOLL_CLOEXEC);
  struct epoll_event interest = {.events = EPOLLIN | EPOLLOUT | EPOLLET};
  if (epoll_ctl(serial_changes, EPOLL_CTL_ADD, stream, &interest) < 0) die("watch the serial port");
}

static void listen_on_vsock(void) {
  struct sockaddr_vm address = {.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = VSOCK_PORT};
  listener = socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (bind(listener, (struct sockaddr *)&address, sizeof address) < 0 || listen(listener, 16) < 0) die("listen on vsock");
}

void transport_open(struct transport_events events) {
  notify = events;
  const char *kind = getenv("coppice_link");
  if (kind && strcmp(kind, "vsock") == 0) listen_on_vsock();
  else open_serial_port();
}

static void on_connection(void *unused) {
  (void)unused;
  struct sockaddr_vm peer = {0};
  socklen_t size = sizeof peer;
  int connection = accept4(listener, (struct sockaddr *)&peer, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (connection < 0) return;
  /* Anyone else is a process of this guest, to which the link would give root. */
  if (peer.svm_cid != VMADDR_CID_HOST) {
    close(connection);
    return;
  }
  if (stream >= 0) close(stream);
  stream = connection;
  notify.on_connected();
}

static void on_stream_ready(void *unused) {
  (void)unused;
  struct epoll_event change;
  if (serial_changes >= 0) epoll_wait(serial_changes, &change, 1, 0);
  notify.on_ready();
}

void transport_wait(bool has_output) {
  if (serial_changes >= 0) {
    wait_for(serial_changes, POLLIN, on_stream_ready, NULL);
    return;
  }
  if (stream >= 0) wait_for(stream, has_output ? POLLIN | POLLOUT : POLLIN, on_stream_ready, NULL);
  wait_for(listener, POLLIN, on_connection, NULL);
}

static size_t bytes_moved(ssize_t result) {
  if (result > 0) return (size_t)result;
  bool lost = result == 0 || (errno != EAGAIN && errno != EINTR && errno != ENOMEM);
  if (lost && listener >= 0) {
    close(stream);
    stream = -1;
  }
  return 0;
}

size_t transport_read(void *into, size_t bytes) { return stream < 0 ? 0 : bytes_moved(read(stream, into, bytes)); }

size_t transport_write(const void *from, size_t bytes) {
  return stream < 0 ? 0 : bytes_moved(write(stream, from, bytes));
}
