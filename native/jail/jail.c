/*
 * Confines itself, then becomes a VMM. It runs as root in the VM's folder, leaves a witness as its parent, and does
 * each step in the order given:
 *
 *   cgroup FILE                          joins a cgroup
 *   network NAMESPACE IP MAC OWN_MAC     joins a network, and writes the name of its tap to the file `tap`
 *   root FOLDER                          takes mounts of its own, and makes FOLDER the jail
 *   share PATH NAME, show PATH NAME      puts a file or folder in the jail, writable or read-only
 *   own PATH                             gives a file to the VMM's user
 *   device PATH                          makes that device in the jail
 *   enter                                leaves the machine's files and root's rights behind; the tap is descriptor 3
 *   run PROGRAM ARGUMENTS...             with the user's id in place of each `{uid}`
 *
 * One program and no shell, because every fork waits for it.
 */
#include "jail.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Above the ranges that Debian and systemd hand out. Adding the pid gives each living VMM a user of its own. */
#define FIRST_UID 0x70000000u
#define TAP_DESCRIPTOR 3

static uid_t user;
static const char *root = "";
static int tap = -1;

void die(const char *action, const char *subject) {
  fprintf(stderr, "The jail cannot %s %s: %s\n", action, subject, strerror(errno));
  _exit(EXIT_FAILURE);
}

uid_t own_user(void) { return FIRST_UID + (uid_t)getpid(); }

void drop_rights(uid_t to) {
  if (setgroups(0, NULL) < 0 || setgid(to) < 0 || setuid(to) < 0) die("drop the rights of", "root");
}

static void write_file(const char *path, const char *text) {
  int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || write(file, text, strlen(text)) < 0 || close(file) < 0) die("write", path);
}

/* Before any step, so that no VMM is ever unknown. Pids are reused, and the start time tells this process from others. */
static void record_process(void) {
  char line[1024] = "", record[64];
  FILE *status = fopen("/proc/self/stat", "re");
  if (!status || !fgets(line, sizeof line, status)) die("read", "/proc/self/stat");
  fclose(status);
  char *field = strrchr(line, ')');
  for (int skipped = 0; field && skipped < 20; skipped++) field = strchr(field + 1, ' ');
  if (!field) die("read", "/proc/self/stat");
  snprintf(record, sizeof record, "%d %llu", getpid(), strtoull(field, NULL, 10));
  write_file("pid", record);
}

static void bind_mount(const char *source, const char *target, unsigned long flags) {
  if (mount(source, target, NULL, MS_BIND, NULL) < 0 ||
      mount(NULL, target, NULL, MS_REMOUNT | MS_BIND | MS_NOSUID | flags, NULL) < 0) {
    die("mount", source);
  }
}

static void make_root(const char *folder) {
  root = folder;
  if (unshare(CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0) {
    die("take mounts for", folder);
  }
  /* This also lifts the nodev and noexec that /run usually has. */
  bind_mount(folder, folder, 0);
  if (chown(folder, user, user) < 0) die("hand over", folder);
}

/* Makes the folders on the way. */
static const char *path_in_jail(const char *name) {
  static char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", root, name);
  for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = '\0';
    mkdir(path, 0755);
  }
  return path;
}

static void put_in_jail(const char *source, const char *name, unsigned long flags) {
  const char *target = path_in_jail(name);
  struct stat facts;
  if (stat(source, &facts) < 0) die("find", source);
  if ((S_ISDIR(facts.st_mode) ? mkdir(target, 0755) : mknod(target, S_IFREG, 0)) < 0) die("make", target);
  bind_mount(source, target, MS_NODEV | flags);
}

static void make_device(const char *path) {
  const char *target = path_in_jail(path);
  struct stat facts;
  if (stat(path, &facts) < 0 || mknod(target, S_IFCHR | 0600, facts.st_rdev) < 0 || chown(target, user, user) < 0) {
    die("make the device", path);
  }
}

static void enter(void) {
  if (chdir(root) < 0 || syscall(SYS_pivot_root, ".", ".") < 0 || umount2(".", MNT_DETACH) < 0 || chdir("/") < 0) {
    die("enter", root);
  }
  drop_rights(user);
  if (dup2(tap, TAP_DESCRIPTOR) < 0) die("pass on", "the tap");
  if (tap == TAP_DESCRIPTOR) tap = -1;
}

_Noreturn static void run(char **command) {
  char uid[16];
  snprintf(uid, sizeof uid, "%u", user);
  for (char **word = command; *word; word++) {
    if (strcmp(*word, "{uid}") == 0) *word = uid;
  }
  if (tap >= 0) close(tap);
  /* A core file would hold the guest's memory. */
  if (setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) < 0 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0) {
    die("restrict", command[0]);
  }
  execv(command[0], command);
  die("run", command[0]);
}

int main(int count, char **words) {
  /* A port or a lock that the worker had left open would be denied to the next worker. Linux before 5.9 lacks this. */
  syscall(SYS_close_range, STDERR_FILENO + 1, ~0u, 0);
  umask(022);
  leave_witness();
  user = own_user();
  record_process();
  char **next = words + 1, **const end = words + count;
#define STEP(name, arguments) (end - next > (arguments) && strcmp(*next, name) == 0 && (next += 1 + (arguments)))
  for (char **step = next;; step = next) {
    if (STEP("cgroup", 1)) write_file(step[1], "0");
    else if (STEP("network", 4)) tap = join_network(step[1], step[2], step[3], step[4], user);
    else if (STEP("root", 1)) make_root(step[1]);
    else if (STEP("share", 2)) put_in_jail(step[1], step[2], MS_NOEXEC);
    else if (STEP("show", 2)) put_in_jail(step[1], step[2], MS_RDONLY);
    else if (STEP("device", 1)) make_device(step[1]);
    else if (STEP("enter", 0)) enter();
    else if (STEP("run", 1)) run(step + 1);
    else if (!STEP("own", 1)) break;
    else if (chown(step[1], user, user) < 0) die("hand over", step[1]);
  }
  errno = EINVAL;
  die("understand", *next ? *next : "a command with no program");
}
