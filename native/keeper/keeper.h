#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Half of rlLimits.outputBytes. */
#define HALF_BYTES (128 << 10)

/* Tells processes that began after it from older ones. Ticks alone are too coarse. */
struct moment {
  uint64_t tick;
  pid_t last_pid;
};

/* host/rl/keeper.ts has the same numbers. */
enum ending { ENDING_NONE, ENDING_COMMAND_DONE, ENDING_SHELL_ENDED, ENDING_TIMED_OUT, ENDING_FLOODED };

/* All that is known of a job, in a mapped file: a keeper that is killed loses nothing. */
struct record {
  /* The first half is the start of the output. The second is a ring, with its end. */
  char output[2 * HALF_BYTES];
  loff_t position;
  uint64_t laps;
  uint64_t deadline_ms, bytes_before;
  struct moment start;
  pid_t pid;
  uint32_t number;
  enum ending ending;
  int status;
  bool is_finished;
};

struct open_record {
  int file;
  struct record *at;
};

_Noreturn void die(const char *action);

bool open_record(const char *name, bool may_create, struct open_record *record);
uint64_t output_bytes(const struct record *record);
/* Takes what is in the pipe now. Returns false if nothing was. */
bool record_pipe(struct open_record record, int pipe);
void record_file(struct record *record, const char *path, uint64_t max_bytes);
void print_record(const struct record *record, uint64_t max_bytes);

struct moment present_moment(void);
/* Kills the shell and what it has started since then. */
void kill_job(pid_t shell, struct moment since);

int watch(char **arguments);
