/*
 * Sees one job to its end and prints the result. It then stays, to drain what background jobs print, until the next
 * keeper takes over. Any number may be started for one job: each goes on from the job's record.
 */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <time.h>

#include "../hook/mailbox.h"
#include "keeper.h"

#define HAND_OVER_SIGNAL SIGUSR1
#define LOOK_EVERY_MS 1000
#define DEATH_WAIT_MS 2000
/* The shell ended before it took the command. host/rl/keeper.ts has the same number. */
#define EXIT_NOT_BEGUN 3

/* What is printed between two steps opens the second one's output, so this record is renamed to be its. */
static const char next_record[] = "next";

static struct {
  const char *name, *output_path;
  pid_t pid;
  uint64_t timeout_ms, flood_bytes, shown_bytes;
  /* Only for a step of the episode's shell. Any other job is a process of its own. */
  struct mailbox *mailbox;
} job;
static int hand_over_requests, output_pipe, bell = -1;

static uint64_t monotonic_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

static void take_over(void) {
  sigset_t signals;
  sigfillset(&signals);
  sigprocmask(SIG_BLOCK, &signals, NULL);
  sigemptyset(&signals);
  sigaddset(&signals, HAND_OVER_SIGNAL);
  hand_over_requests = signalfd(-1, &signals, SFD_CLOEXEC);
  int file = open("lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || hand_over_requests < 0) die("open the lock");
  struct flock whole = {.l_type = F_WRLCK}, held = whole;
  if (fcntl(file, F_GETLK, &held) == 0 && held.l_type != F_UNLCK && held.l_pid > 1) {
    kill(held.l_pid, HAND_OVER_SIGNAL);
    kill(held.l_pid, SIGCONT);
  }
  if (fcntl(file, F_SETLKW, &whole) < 0) die("take the lock");
}

static int open_pipe(const char *path, int access) {
  mkfifo(path, 0600);
  int pipe = open(path, access | O_NONBLOCK | O_CLOEXEC);
  if (pipe < 0) die("open a pipe");
  return pipe;
}

static void open_mailbox(void) {
  int file = open(MAILBOX_PATH, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || fallocate(file, 0, 0, sizeof *job.mailbox) < 0 || !(job.mailbox = map_mailbox())) die("open the mailbox");
  close(file);
  mkdir(SAVED_FOLDER, 0700);
  bell = open_pipe(BELL_PATH, O_RDWR);
}

/* `keeper enter` waits for this. */
static void admit_process(void) {
  char path[32];
  struct stat process;
  snprintf(path, sizeof path, "/proc/%d", job.pid);
  if (stat(path, &process) < 0) return;
  const char *const shared[] = {"output", MAILBOX_PATH, BELL_PATH, SAVED_FOLDER};
  for (size_t i = 0; i < (job.mailbox ? sizeof shared / sizeof *shared : 1); i++) {
    if (chown(shared[i], process.st_uid, process.st_gid) < 0) die("give the job its files");
  }
  close(open("ready", O_WRONLY | O_CREAT | O_CLOEXEC, 0644));
}

static struct open_record begin_record(void) {
  struct open_record record;
  if (open_record(job.name, false, &record)) return record;
  open_record(next_record, true, &record);
  record.at->deadline_ms = monotonic_ms() + job.timeout_ms;
  record.at->bytes_before = output_bytes(record.at);
  record.at->pid = job.pid;
  if (job.mailbox) {
    record.at->start = present_moment();
    record.at->number = job.mailbox->asked + 1;
  }
  if (rename(next_record, job.name) < 0) die("name a record");
  return record;
}

static bool has_begun(const struct record *record) { return !job.mailbox || job.mailbox->begun == record->number; }

static void ask_shell(struct record *record, const char *command) {
  const char *sandbox_id = getenv("E2B_SANDBOX_ID");
  if (job.mailbox->asked != record->number) {
    snprintf(job.mailbox->command, sizeof job.mailbox->command, "%s", command);
    snprintf(job.mailbox->sandbox_id, sizeof job.mailbox->sandbox_id, "%s", sandbox_id ? sandbox_id : "");
  }
  job.mailbox->pid = record->pid = job.pid;
  job.mailbox->asked = record->number;
  wake_shell(job.mailbox);
}

/* `process` is a descriptor, or -1 for one that was gone already. */
static bool has_ended(int process, int wait_ms) {
  return process < 0 || poll(&(struct pollfd){.fd = process, .events = POLLIN}, 1, wait_ms) > 0;
}

static bool is_flood(const struct record *record) {
  struct stat file;
  if (job.output_path && stat(job.output_path, &file) == 0) return (uint64_t)file.st_size > job.flood_bytes;
  return output_bytes(record) - record->bytes_before > job.flood_bytes;
}

static enum ending await_ending(struct open_record record, int process) {
  for (;;) {
    bool is_gone = has_ended(process, 0);
    if (job.mailbox && job.mailbox->done == record.at->number) {
      record.at->status = job.mailbox->status;
      return ENDING_COMMAND_DONE;
    }
    if (is_gone && !has_begun(record.at)) exit(EXIT_NOT_BEGUN);
    if (is_gone) return ENDING_SHELL_ENDED;
    if (is_flood(record.at)) return ENDING_FLOODED;
    uint64_t now = monotonic_ms();
    if (now >= record.at->deadline_ms) return ENDING_TIMED_OUT;

    uint64_t left_ms = record.at->deadline_ms - now;
    struct pollfd waits[] = {{hand_over_requests, POLLIN, 0}, {bell, POLLIN, 0}, {output_pipe, POLLIN, 0}, {process, POLLIN, 0}};
    poll(waits, sizeof waits / sizeof *waits, left_ms < LOOK_EVERY_MS ? (int)left_ms : LOOK_EVERY_MS);
    if (waits[0].revents) exit(EXIT_SUCCESS);
    for (char rings[64]; waits[1].revents && read(bell, rings, sizeof rings) == sizeof rings;) continue;
    if (waits[2].revents) record_pipe(record, output_pipe);
  }
}

static void finish(struct open_record record) {
  int process = (int)syscall(SYS_pidfd_open, record.at->pid, 0);
  if (process < 0 && errno != ESRCH) die("watch the job's process");
  if (!record.at->ending) record.at->ending = await_ending(record, process);
  if (record.at->ending == ENDING_TIMED_OUT || record.at->ending == ENDING_FLOODED) {
    kill_job(record.at->pid, record.at->start);
    has_ended(process, DEATH_WAIT_MS);
  }
  record_pipe(record, output_pipe);
  if (job.output_path) record_file(record.at, job.output_path, 2 * job.flood_bytes);
  record.at->is_finished = true;
}

/* Until nothing is left that could print. `reader` is not a writer too, so it can tell. */
static void drain(int reader) {
  struct open_record record = {.file = -1};
  for (;;) {
    struct pollfd waits[] = {{hand_over_requests, POLLIN, 0}, {reader, POLLIN, 0}};
    poll(waits, sizeof waits / sizeof *waits, -1);
    if (waits[0].revents || !(waits[1].revents & POLLIN)) return;
    if (job.mailbox) {
      if (record.file < 0) open_record(next_record, true, &record);
      record_pipe(record, reader);
    } else {
      static char unwanted[64 << 10];
      if (read(reader, unwanted, sizeof unwanted) == 0) return;
    }
  }
}

/* FOLDER JOB PID TIMEOUT_MS FLOOD_BYTES SHOWN_BYTES [OUTPUT_PATH]. A step's command is in COPPICE_COMMAND. */
int watch(char **arguments) {
  const char *command = getenv("COPPICE_COMMAND");
  job.name = arguments[1];
  job.pid = atoi(arguments[2]);
  job.timeout_ms = strtoull(arguments[3], NULL, 10);
  job.flood_bytes = strtoull(arguments[4], NULL, 10);
  job.shown_bytes = strtoull(arguments[5], NULL, 10);
  job.output_path = arguments[6];
  mkdir(arguments[0], 0755);
  if (chdir(arguments[0]) < 0) die("enter the job's folder");

  struct open_record record;
  /* A later step may be running by now, and its keeper must go on. */
  if (open_record(job.name, false, &record) && record.at->is_finished) {
    print_record(record.at, job.shown_bytes);
    return EXIT_SUCCESS;
  }
  take_over();
  int reader = open_pipe("output", O_RDONLY);
  output_pipe = open_pipe("output", O_RDWR);
  if (command) open_mailbox();
  record = begin_record();
  if (!record.at->is_finished) {
    admit_process();
    if (command && !record.at->ending && !has_begun(record.at)) ask_shell(record.at, command);
    finish(record);
  }
  print_record(record.at, job.shown_bytes);
  munmap(record.at, sizeof *record.at);
  close(record.file);
  close(output_pipe);
  drain(reader);
  return EXIT_SUCCESS;
}
