/* Calls to the host, which does all the work. host/volumes/calls.ts is the other end. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { KEY_BYTES = 16, BLOCK_BYTES = 2 << 20 };

/* Guests in snapshots keep this program, so these never change. */
enum operation { PING, STAT, LIST, READ, READ_LINK, MAKE, WRITE, TRUNCATE, SET_ATTRIBUTES, REMOVE, RENAME };

struct call {
  enum operation operation;
  const char *path;
  /* -1 stands for one that is not given. */
  int64_t numbers[5];
  const void *data;
  size_t data_bytes;
};

/* Times are in milliseconds. In a list, each is followed by a name and a NUL. */
struct entry {
  int64_t inode, mode, uid, gid, size, atime, mtime, ctime;
};

/* `key` says which of the sandbox's mounts this is. */
void link_use(const char *key);
/* Waits for as long as it takes, across forks and moves. Gives the size of the answer, or minus an errno. */
ssize_t link_call(const struct call *call, void *answer, size_t room);
