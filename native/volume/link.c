#include "link.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* As in host/network/addresses.ts. */
#define GATEWAY "10.192.0.1"
#define PORT 5001

struct header {
  uint32_t operation, path_bytes, data_bytes, unused;
  char key[KEY_BYTES];
  int64_t numbers[5];
};

static char own_key[KEY_BYTES];
static int connection = -1;

void link_use(const char *key) { memcpy(own_key, key, KEY_BYTES); }

static bool reconnect(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT), .sin_addr.s_addr = inet_addr(GATEWAY)};
  connection = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = 1}, sizeof(struct timeval));
  return connect(connection, (struct sockaddr *)&address, sizeof address) == 0;
}

static bool send_all(const void *data, size_t bytes, int flags) {
  for (size_t done = 0; done < bytes;) {
    ssize_t sent = send(connection, (const char *)data + done, bytes - done, flags | MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) done += (size_t)sent;
  }
  return true;
}

/* A fork's host has never heard of this connection, and says so only when something is sent on it. */
static bool receive_all(void *data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t got = recv(connection, (char *)data + done, bytes - done, MSG_WAITALL);
    if (got > 0) done += (size_t)got;
    else if (got == 0 || (errno != EAGAIN && errno != EINTR)) return false;
    else if (!send_all(&(struct header){.operation = PING}, sizeof(struct header), 0)) return false;
  }
  return true;
}

ssize_t link_call(const struct call *call, void *answer, size_t room) {
  struct header header = {call->operation, (uint32_t)strlen(call->path), (uint32_t)call->data_bytes, 0, {0}, {0}};
  memcpy(header.key, own_key, KEY_BYTES);
  memcpy(header.numbers, call->numbers, sizeof header.numbers);
  for (unsigned attempt = 0;; attempt++) {
    struct {
      uint32_t error, bytes;
    } reply;
    if ((connection >= 0 || reconnect()) && send_all(&header, sizeof header, MSG_MORE) &&
        send_all(call->path, header.path_bytes, call->data_bytes ? MSG_MORE : 0) && send_all(call->data, call->data_bytes, 0) &&
        receive_all(&reply, sizeof reply) && reply.bytes <= room && receive_all(answer, reply.bytes)) {
      return reply.error ? -(ssize_t)reply.error : (ssize_t)reply.bytes;
    }
    close(connection);
    connection = -1;
    if (attempt > 0) usleep(200000);
  }
}
