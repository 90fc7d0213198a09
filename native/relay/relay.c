/*
 * The gateway's end in a guest, for host/rl/relay.ts. It shows the host one caller at a time, and keeps what that one has
 * sent until it is answered. So a snapshot holds the call, and whichever host restores it is shown the call again.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

/* Not 127.0.0.1, whose ports a sandbox's public address reaches. host/rl/relay.ts has the same numbers. */
#define ADDRESS "127.0.0.77"
#define CALLERS_PORT 28400
#define HOST_PORT 28401
#define FRAME_BYTES (64u << 10)
/* More than the host takes, so that it is the host that refuses. */
#define MAX_REQUEST_BYTES (17u << 20)
#define MAX_ANSWER_BYTES (256u << 20)
#define MAX_CALLERS 64
#define SLOW_READER_SECONDS 60

/* Each begins with this and a u32: the steps answered so far, the length of the data that follows, or 0. */
enum frame { FRAME_NEXT_CALL = 1, FRAME_DATA, FRAME_INPUT_ENDED };

static int host = -1, callers[MAX_CALLERS];
static size_t caller_count;
static uint32_t steps;
static struct {
  int socket;
  bool has_input_ended;
  size_t length;
  char data[MAX_REQUEST_BYTES];
} call;

static int listen_on(uint16_t port) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = inet_addr(ADDRESS)};
  int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), yes = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
  if (bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, SOMAXCONN) == 0) return listener;
  fprintf(stderr, "cannot listen on " ADDRESS ":%d: %s\n", port, strerror(errno));
  exit(EXIT_FAILURE);
}

static void drop_host(void) {
  if (host >= 0) close(host);
  host = -1;
}

static void tell_host(enum frame kind, size_t value, void *data) {
  uint32_t header[] = {kind, (uint32_t)value};
  struct iovec parts[] = {{header, sizeof header}, {data, data ? value : 0}};
  if (host >= 0 && writev(host, parts, 2) != (ssize_t)(sizeof header + parts[1].iov_len)) drop_host();
}

static void show_call_from(size_t at) {
  for (; at < call.length; at += FRAME_BYTES) {
    tell_host(FRAME_DATA, call.length - at < FRAME_BYTES ? call.length - at : FRAME_BYTES, call.data + at);
  }
  if (call.has_input_ended) tell_host(FRAME_INPUT_ENDED, 0, NULL);
}

static void end_call(void) {
  if (call.socket >= 0) close(call.socket);
  call.socket = -1;
  call.length = 0;
  call.has_input_ended = false;
}

static void read_call(void) {
  size_t before = call.length;
  ssize_t bytes = recv(call.socket, call.data + before, sizeof call.data - before, MSG_DONTWAIT);
  if (bytes < 0 && errno == EAGAIN) return;
  if (bytes > 0) call.length += (size_t)bytes;
  call.has_input_ended = bytes <= 0 || call.length == sizeof call.data;
  if (call.length == 0) end_call();
  else show_call_from(before);
}

static bool read_from_host(void *data, size_t bytes) { return recv(host, data, bytes, MSG_WAITALL) == (ssize_t)bytes; }

/* A u32 that says whether it is a step, a u32 length, and the bytes. Part of one changes nothing. */
static void take_answer(void) {
  uint32_t header[2];
  char *answer = read_from_host(header, sizeof header) && header[1] <= MAX_ANSWER_BYTES ? malloc(header[1]) : NULL;
  if (answer && header[1] > 0 && read_from_host(answer, header[1])) {
    steps += header[0];
    setsockopt(call.socket, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){.tv_sec = SLOW_READER_SECONDS}, sizeof(struct timeval));
    send(call.socket, answer, header[1], 0);
    end_call();
    tell_host(FRAME_NEXT_CALL, steps, NULL);
  } else {
    drop_host();
  }
  free(answer);
}

static void accept_host(int listener) {
  int newer = accept(listener, NULL, NULL);
  if (newer < 0) return;
  drop_host();
  host = newer;
  tell_host(FRAME_NEXT_CALL, steps, NULL);
  show_call_from(0);
}

/* The oldest that has sent something. One that only holds a connection open blocks nobody. */
static void choose_call(const struct pollfd *waits, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (!waits[i].revents) continue;
    call.socket = callers[i];
    memmove(callers + i, callers + i + 1, (--caller_count - i) * sizeof *callers);
    read_call();
    return;
  }
}

/* STEPS: how many have been answered already. */
int main(int count, char **arguments) {
  steps = count > 1 ? (uint32_t)strtoul(arguments[1], NULL, 10) : 0;
  call.socket = -1;
  signal(SIGPIPE, SIG_IGN);
  /* The host starts the agent once it can connect, so the agent's port comes first. */
  int callers_listener = listen_on(CALLERS_PORT), host_listener = listen_on(HOST_PORT);
  enum { HOST, HOST_LISTENER, CALL, CALLERS_LISTENER, CALLERS };
  for (;;) {
    struct pollfd waits[CALLERS + MAX_CALLERS] = {
        [HOST] = {host, POLLIN, 0},
        [HOST_LISTENER] = {host_listener, POLLIN, 0},
        [CALL] = {call.has_input_ended ? -1 : call.socket, POLLIN, 0},
        [CALLERS_LISTENER] = {caller_count < MAX_CALLERS ? callers_listener : -1, POLLIN, 0},
    };
    size_t watched = call.socket < 0 ? caller_count : 0;
    for (size_t i = 0; i < watched; i++) waits[CALLERS + i] = (struct pollfd){callers[i], POLLIN, 0};
    if (poll(waits, CALLERS + watched, -1) < 0) continue;

    if (waits[HOST].revents) take_answer();
    else if (waits[HOST_LISTENER].revents) accept_host(host_listener);
    else if (waits[CALL].revents) read_call();
    else if (!waits[CALLERS_LISTENER].revents) choose_call(waits + CALLERS, watched);
    else if ((callers[caller_count] = accept(callers_listener, NULL, NULL)) >= 0) caller_count++;
  }
}
