/* Keeps the start and the end of a job's output. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "keeper.h"

bool open_record(const char *name, bool may_create, struct open_record *record) {
  record->file = open(name, O_RDWR | O_CLOEXEC | (may_create ? O_CREAT : 0), 0600);
  if (record->file < 0 && errno == ENOENT && !may_create) return false;
  if (record->file < 0 || (may_create && fallocate(record->file, 0, 0, sizeof *record->at) < 0)) die("make a record");
  record->at = mmap(NULL, sizeof *record->at, PROT_READ | PROT_WRITE, MAP_SHARED, record->file, 0);
  if (record->at == MAP_FAILED) die("map a record");
  return true;
}

uint64_t output_bytes(const struct record *record) { return record->laps * HALF_BYTES + (uint64_t)record->position; }

static size_t make_room(struct record *record) {
  if (record->position == sizeof record->output) {
    record->position = HALF_BYTES;
    record->laps++;
  }
  return sizeof record->output - (size_t)record->position;
}

bool record_pipe(struct open_record record, int pipe) {
  int waiting = 0;
  if (ioctl(pipe, FIONREAD, &waiting) < 0 || waiting == 0) return false;
  for (size_t left = (size_t)waiting; left > 0;) {
    size_t room = make_room(record.at);
    /* The kernel moves the bytes and the position in one call, so that no kill falls between the two. */
    ssize_t moved = splice(pipe, NULL, record.file, &record.at->position, left < room ? left : room, SPLICE_F_NONBLOCK);
    if (moved <= 0) break;
    left -= (size_t)moved;
  }
  return true;
}

void record_file(struct record *record, const char *path, uint64_t max_bytes) {
  struct stat status;
  int file = open(path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
  if (file < 0) return;
  if (fstat(file, &status) == 0 && S_ISREG(status.st_mode)) {
    record->position = 0;
    record->laps = 0;
    while (output_bytes(record) < max_bytes) {
      size_t room = make_room(record);
      ssize_t bytes = read(file, record->output + record->position, room);
      if (bytes <= 0) break;
      record->position += bytes;
    }
  }
  close(file);
}

static void print_range(const struct record *record, uint64_t from, uint64_t to) {
  while (from < to) {
    uint64_t within = from % HALF_BYTES, bytes = to - from < HALF_BYTES - within ? to - from : HALF_BYTES - within;
    fwrite(record->output + (from < HALF_BYTES ? 0 : HALF_BYTES) + within, 1, bytes, stdout);
    from += bytes;
  }
}

/* A line of numbers, and then the output, less its middle if it is too long. */
void print_record(const struct record *record, uint64_t max_bytes) {
  if (max_bytes > sizeof record->output) max_bytes = sizeof record->output;
  uint64_t total = output_bytes(record), half = max_bytes / 2, kept = total <= max_bytes ? total : 2 * half;
  printf("%d %d %d %" PRIu64 " %" PRIu64 "\n", record->ending, record->status, record->pid, kept, total - kept);
  print_range(record, 0, kept / 2);
  print_range(record, total - (kept - kept / 2), total);
  fflush(stdout);
}
