/*
 * The file through which the keeper gives an episode's bash its commands. Both map it, so the shell holds no descriptor
 * that a command could close, and either side can die at any point without a command running twice.
 */
#pragma once
#include <fcntl.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SHELL_FOLDER "/dev/.coppice/steps/shell"
#define MAILBOX_PATH SHELL_FOLDER "/mailbox"
/* A pipe that wakes the keeper. */
#define BELL_PATH SHELL_FOLDER "/bell"
/* The only folder that the shell's user may write to. */
#define SAVED_FOLDER SHELL_FOLDER "/saved"

struct mailbox {
  /* Commands are numbered from 1. */
  _Atomic uint32_t asked, begun, done;
  /* The shell that is to run it. */
  _Atomic pid_t pid;
  _Atomic uint32_t changes;
  int status;
  char sandbox_id[128];
  char command[128 << 10];
};

static inline struct mailbox *map_mailbox(void) {
  int file = open(MAILBOX_PATH, O_RDWR | O_CLOEXEC);
  if (file < 0) return NULL;
  struct mailbox *mailbox = mmap(NULL, sizeof *mailbox, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return mailbox == MAP_FAILED ? NULL : mailbox;
}

static inline void wake_shell(struct mailbox *mailbox) {
  mailbox->changes++;
  syscall(SYS_futex, &mailbox->changes, FUTEX_WAKE, INT32_MAX, NULL);
}

/* Waits for the next command, and marks it as begun. */
static inline void take_command(struct mailbox *mailbox, pid_t shell) {
  for (;;) {
    uint32_t changes = mailbox->changes;
    if (mailbox->asked != mailbox->begun && mailbox->pid == shell) break;
    syscall(SYS_futex, &mailbox->changes, FUTEX_WAIT, changes, NULL);
  }
  mailbox->begun = mailbox->asked;
}
