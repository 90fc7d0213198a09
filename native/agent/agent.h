/* The guest agent: PID 1 of every sandbox. docs/guest-link.md specifies its protocol. */
#pragma once

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define PROTOCOL_VERSION 1
#define MAX_MESSAGE_BYTES (2u << 20)
#define MAX_DATA_BYTES (256u << 10)
#define MAX_PROCESSES 1024
#define MAX_HANDLES 1024

enum operation {
  OP_RESTORED = 1,
  OP_FIND_USER = 2,
  OP_SPAWN = 3,
  OP_LIST_PROCESSES = 4,
  OP_READ_OUTPUT = 5,
  OP_WRITE_INPUT = 6,
  OP_CLOSE_INPUT = 7,
  OP_SIGNAL = 8,
  OP_RESIZE = 9,
  OP_OPEN = 10,
  OP_READ = 11,
  OP_WRITE = 12,
  OP_CLOSE = 13,
  OP_STAT = 14,
  OP_READ_DIRECTORY = 15,
  OP_MAKE_DIRECTORY = 16,
  OP_RENAME = 17,
  OP_REMOVE = 18,
  OP_SET_ATTRIBUTES = 19,
  OP_CONNECT = 20,
  OP_SHUTDOWN = 21,
  OP_OPEN_WATCHER = 22,
  OP_ADD_WATCH = 23,
  OP_DISK_USAGE = 24,
  OP_SYNC = 25,
  OP_BECOME_CONTAINER = 26,
  OP_SET_MODE = 27,
};

/* buffer.c: a growing queue of bytes, and the protocol's little-endian fields. */
struct buffer {
  uint8_t *memory;
  size_t start, length, capacity;
};
static inline uint8_t *buffer_data(const struct buffer *buffer) { return buffer->memory + buffer->start; }
/* Makes room after the end and returns it. The caller adds what it used to `length`. */
uint8_t *buffer_reserve(struct buffer *buffer, size_t bytes);
void buffer_append(struct buffer *buffer, const void *data, size_t bytes);
void buffer_consume(struct buffer *buffer, size_t bytes);
void buffer_free(struct buffer *buffer);
void put_u32(struct buffer *buffer, uint32_t value);
void put_u64(struct buffer *buffer, uint64_t value);
void put_bytes(struct buffer *buffer, const void *data, size_t bytes);
void put_text(struct buffer *buffer, const char *text);

/* Reading past the end gives zeros and sets `malformed`. */
struct request {
  uint32_t id;
  const uint8_t *next, *end;
  bool malformed;
};
uint32_t take_u32(struct request *request);
uint64_t take_u64(struct request *request);
const uint8_t *take_bytes(struct request *request, size_t *bytes);
const char *take_text(struct request *request);

/* A handler fills `reply` and returns 0, or returns an errno, or answers later with link_reply. */
#define REPLY_LATER (-1)
typedef int handler(struct request *request, struct buffer *reply);

/* main.c */
typedef void on_ready(void *context);
/* Holds for one turn of the loop. A callback may find that its descriptor is no longer ready. */
void wait_for(int fd, short events, on_ready *callback, void *context);
void wake_at(uint64_t monotonic_ms);
uint64_t monotonic_ms(void);
void handle_request(uint32_t operation, struct request *request);
void forget_session(void);
_Noreturn void die(const char *action);

/* boot.c */
void boot(void);
void network_raise(bool has_gateway);
handler handle_restored;

/* container.c */
extern bool is_container;
handler handle_become_container;
/* In a process that has namespaces of its own: gives it the mounts and the capabilities of a Dockerfile's RUN. */
int isolate(void);

/* transport.c: the byte stream to the host, over a serial port or vsock. */
void transport_open(void);
void transport_wait(bool has_output);
/* Both return the bytes moved, which is 0 while no host is connected. */
size_t transport_read(void *into, size_t bytes);
size_t transport_write(const void *from, size_t bytes);

/* link.c: frames, and the reliable session that carries requests and replies. */
void link_reset_framing(void);
void link_receive(void);
/* Sends what it can, and returns whether more is left. */
bool link_flush(void);
void link_reply(uint32_t id, int error, const struct buffer *reply);

/* users.c */
struct user {
  uid_t uid;
  gid_t gid;
  char name[256], home[1024];
  bool has_named_group;
};
bool find_user(const char *name, struct user *user);
int become_user(const struct user *user);
void put_owner_names(struct buffer *reply, uid_t uid, gid_t gid);
handler handle_find_user;

/* launch.c */
enum spawn_flag { SPAWN_STDIN = 1, SPAWN_TERMINAL = 2, SPAWN_ISOLATED = 4 };
enum launch_step { STEP_SYSTEM = 1, STEP_USER = 2, STEP_DIRECTORY = 3, STEP_PROGRAM = 4 };
struct launched {
  pid_t pid;
  int input, output[2];
  bool terminal;
};
/* Reads the rest of a spawn request and starts the process. On failure, says which step failed. */
int launch(struct request *request, struct launched *launched, enum launch_step *failed_step);

/* pending_write.c: a write that is answered once a slow reader has taken all of it. */
struct pending_write {
  uint32_t request_id;
  struct buffer rest;
};
int pending_write_start(struct pending_write *pending, int fd, uint32_t request_id, const uint8_t *data, size_t bytes);
void pending_write_continue(struct pending_write *pending, int fd);
void pending_write_finish(struct pending_write *pending, int error);

/* processes.c */
handler handle_spawn, handle_list_processes, handle_read_output, handle_write_input, handle_close_input, handle_signal,
    handle_resize;
void processes_wait(void);
void processes_reap(void);
void processes_forget_session(void);

/* handles.c: open files, sockets and watchers, which last as long as the session. */
handler handle_open, handle_read, handle_write, handle_close, handle_connect, handle_shutdown, handle_open_watcher,
    handle_add_watch;
void handles_wait(void);
void handles_forget_session(void);

/* files.c */
handler handle_stat, handle_read_directory, handle_make_directory, handle_rename, handle_remove, handle_set_attributes,
    handle_set_mode, handle_disk_usage, handle_sync;
int remove_tree(const char *path);
int make_parents(const char *path, uid_t uid, gid_t gid);
