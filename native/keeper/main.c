/* Runs a task's commands in its guest, for host/rl/keeper.ts. It needs nothing of the image but /bin/bash. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "../hook/mailbox.h"
#include "keeper.h"

#define MAX_ARGUMENTS 10
#define EXIT_CANNOT_RUN 126

void die(const char *action) {
  fprintf(stderr, "cannot %s: %s\n", action, strerror(errno));
  _exit(EXIT_CANNOT_RUN);
}

/* The text is in no command line, where `pkill -f` would match it. */
static char *const shell_arguments[] = {"bash", NULL};
static char *const command_arguments[] = {
    "bash", "-c", "IFS= read -rd '' BASH_EXECUTION_STRING; exec < /dev/null; eval \"$BASH_EXECUTION_STRING\"", NULL};

/* FOLDER [OUTPUT_PATH]. Becomes a bash that reads COPPICE_COMMAND from its input. */
static int enter(char **arguments) {
  int folder;
  while ((folder = open(arguments[0], O_PATH | O_CLOEXEC)) < 0) usleep(2000);
  while (faccessat(folder, "ready", F_OK, 0) < 0) usleep(2000);
  /* Open for reading too, so that no writer gets SIGPIPE while there is no keeper. */
  int output;
  while ((output = openat(folder, "output", O_RDWR | O_CLOEXEC)) < 0 && errno == EACCES) usleep(2000);
  if (output < 0 || dup2(output, STDERR_FILENO) < 0) die("open the output");
  if (arguments[1]) output = open(arguments[1], O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0666);
  if (output < 0 || dup2(output, STDOUT_FILENO) < 0 || dup2(output, STDERR_FILENO) < 0) die("open the output's file");

  const char *text = getenv("COPPICE_COMMAND");
  int input = memfd_create("input", MFD_CLOEXEC);
  if (!text || input < 0 || pwrite(input, text, strlen(text), 0) < 0 || dup2(input, STDIN_FILENO) < 0) die("pass the command");
  unsetenv("COPPICE_COMMAND");
  execv("/bin/bash", strcmp(arguments[0], SHELL_FOLDER) == 0 ? shell_arguments : command_arguments);
  die("start /bin/bash");
}

/* PID. Prints that shell's next command, for a bash that cannot load the hook. */
static int take(char **arguments) {
  struct mailbox *mailbox = map_mailbox();
  if (!mailbox) die("open the mailbox");
  take_command(mailbox, atoi(arguments[0]));
  return fputs(mailbox->command, stdout) < 0;
}

static char *read_field(FILE *list) {
  char *field = NULL;
  size_t size = 0;
  if (getdelim(&field, &size, '\0', list) > 0) return field;
  free(field);
  return NULL;
}

static int apply(const char *kind, const char *value, const char *path) {
  if (strcmp(kind, "link") == 0) return unlink(path) < 0 && errno != ENOENT ? -1 : symlink(value, path);
  mode_t mode = (mode_t)strtoul(value, NULL, 8);
  if (strcmp(kind, "pipe") == 0) return mkfifo(path, mode) < 0 && errno != EEXIST ? -1 : 0;
  return chmod(path, mode);
}

/* Does what the agent has no operation for. Its input has a kind, a value and a path for each change, ended by NULs. */
static int arrange(void) {
  for (char *kind, *value, *path; (kind = read_field(stdin)) && (value = read_field(stdin)) && (path = read_field(stdin));) {
    if (apply(kind, value, path) < 0) {
      fprintf(stderr, "%s: %s\n", path, strerror(errno));
      return EXIT_FAILURE;
    }
    free(kind);
    free(value);
    free(path);
  }
  return EXIT_SUCCESS;
}

/* It shows as a part of the guest's init, with no word of a path or a job for `ps | grep` or `pkill -f` to find. */
static char **hide_arguments(int count, char **arguments) {
  static char *copies[MAX_ARGUMENTS + 1];
  for (int i = 0; i < count; i++) {
    if (!(copies[i] = strdup(arguments[i]))) die("copy the arguments");
    memset(arguments[i], 0, strlen(copies[i]));
  }
  snprintf(arguments[0], strlen(copies[0]) + 1, "/init");
  prctl(PR_SET_NAME, "init");
  return copies;
}

int main(int count, char **arguments) {
  const char *mode = count > 1 && count <= MAX_ARGUMENTS ? arguments[1] : "";
  if (strcmp(mode, "watch") == 0 && count >= 8) return watch(hide_arguments(count, arguments) + 2);
  if (strcmp(mode, "enter") == 0 && count >= 3) return enter(arguments + 2);
  if (strcmp(mode, "take") == 0 && count == 3) return take(arguments + 2);
  if (strcmp(mode, "arrange") == 0) return arrange();
  errno = EINVAL;
  die("tell what is wanted");
}
