/*
 * A builtin that the image's own bash loads, and that feeds it an episode's commands. A loop in shell code would show in
 * traces, traps, line numbers and `$?`, and a command could redefine it. This is linked to no C library, so that it loads
 * under glibc and musl alike, and uses only what bash has exported unchanged since version 4.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "mailbox.h"

struct word {
  char *text;
};
struct words {
  struct words *next;
  struct word *word;
};
struct builtin {
  const char *name;
  int (*function)(struct words *);
  int flags;
  const char *const *help;
  const char *usage;
  void *handle;
};
enum { BUILTIN_ENABLED = 1 };
enum { PARSE_NOT_INTERACTIVE = 1, PARSE_NO_HISTORY = 4, PARSE_NO_FREE = 8, PARSE_FROM_LINE_ONE = 16 };

extern int parse_and_execute(char *code, const char *source, int flags);
extern void *find_variable(const char *name);
extern void *bind_variable(const char *name, char *value, int flags);
extern int last_command_exit_value, indirection_level;
extern int __cxa_atexit(void (*function)(void *), void *argument, void *library);

#define CLOSED_DESCRIPTORS 256

static pid_t shell;
static char *save_code;

static int run(char *code) {
  /* Or `set -x` would show each line as nested. */
  indirection_level = 0;
  return parse_and_execute(code, "bash", PARSE_NOT_INTERACTIVE | PARSE_NO_HISTORY | PARSE_NO_FREE | PARSE_FROM_LINE_ONE);
}

static int run_step(char *code) {
  int result = run(code);
  /* Inside a builtin, bash leaves a code of its own for bad syntax, which `eval` would turn into 2. */
  if (last_command_exit_value > 256) return last_command_exit_value = 2;
  return result == 0 ? 0 : last_command_exit_value & 0xff;
}

/* In a copy of the shell, so that nothing in this one changes. The copy's end sends no SIGCHLD for a trap to see. */
static void save_state(char *first_code) {
  long copy = syscall(SYS_clone, 0L, 0L, 0L, 0L, 0L);
  if (copy == 0) {
    if (syscall(SYS_close_range, 0, ~0U, 0) < 0) {
      for (int fd = 0; fd < CLOSED_DESCRIPTORS; fd++) close(fd);
    }
    if (first_code) run(first_code);
    _exit(run(save_code) != 0 || rename(SAVED_FOLDER "/next", SAVED_FOLDER "/state") < 0);
  }
  while (copy > 0 && waitpid((pid_t)copy, NULL, (int)__WCLONE) < 0 && errno == EINTR) continue;
}

/* Runs after any EXIT trap, which the next shell must not run again. Nor must it end for the same option. */
static void on_shell_exit(void *unused) {
  (void)unused;
  if (getpid() == shell) save_state("\\builtin trap - EXIT; \\builtin set +eu");
}

/* If this fails, the keeper finds out at its next look. */
static void ring_bell(void) {
  int bell = open(BELL_PATH, O_RDWR | O_NONBLOCK | O_CLOEXEC);
  if (bell < 0) return;
  while (write(bell, "", 1) < 0 && errno == EINTR) continue;
  close(bell);
}

/* A fork has a new id. */
static void follow_sandbox(const struct mailbox *mailbox) {
  static char id[sizeof mailbox->sandbox_id];
  if (strcmp(id, mailbox->sandbox_id) == 0) return;
  strcpy(id, mailbox->sandbox_id);
  if (find_variable("E2B_SANDBOX_ID")) bind_variable("E2B_SANDBOX_ID", id, 0);
}

/* Takes the code that restores the shell's state, and the code that saves it. Never returns. */
static int serve(struct words *arguments) {
  struct mailbox *mailbox = map_mailbox();
  if (!mailbox || !arguments || !arguments->next) return EXIT_FAILURE;
  shell = getpid();
  save_code = strdup(arguments->next->word->text);
  run(arguments->word->text);
  last_command_exit_value = 0;
  if (access(SAVED_FOLDER "/state", F_OK) < 0) save_state(NULL);
  __cxa_atexit(on_shell_exit, NULL, NULL);
  for (;;) {
    take_command(mailbox, shell);
    follow_sandbox(mailbox);
    int status = run_step(mailbox->command);
    if (getpid() != shell) _exit(status);
    save_state(NULL);
    mailbox->status = status;
    mailbox->done = mailbox->begun;
    ring_bell();
  }
}

static const char *const no_help[] = {"", NULL};
struct builtin coppice_steps_struct = {"coppice_steps", serve, BUILTIN_ENABLED, no_help, "", NULL};
