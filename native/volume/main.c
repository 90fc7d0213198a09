/*
 * volume mount KEY PATH shared | read-only | copy-on-write FOLDER: mounts a volume, and leaves a server running for it.
 *   What a copy-on-write mount changes goes to FOLDER, on the guest's own disk.
 * volume unmount PATH: its server ends once no file is open there.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "files.h"
#include "link.h"
#include "name.h"

/* A container's /dev has none. */
#define DEVICE "/dev/.coppice/volumes/fuse"

static void require(bool has_worked, const char *what) {
  if (has_worked) return;
  perror(what);
  exit(1);
}

static void make_folders(const char *path) {
  char partial[PATH_MAX];
  for (const char *end = path; *end;) {
    end = strchrnul(end + 1, '/');
    snprintf(partial, sizeof partial, "%.*s", (int)(end - path), path);
    require(mkdir(partial, 0755) == 0 || errno == EEXIST, partial);
  }
}

static void try_setting(const char *path, const char *value) {
  FILE *setting = fopen(path, "we");
  if (!setting) return;
  fputs(value, setting);
  fclose(setting);
}

/* Gives the status of the volume's root. */
static struct stat mount_volume(const char *path, bool is_shared) {
  mknod(DEVICE, S_IFCHR | 0600, makedev(10, 229));
  const int device = open(DEVICE, O_RDWR);
  require(device >= 0, "open the FUSE device");
  char text[128];
  snprintf(text, sizeof text, "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions", device);
  require(mount("volume", path, "fuse", MS_NOSUID | MS_NODEV | MS_NOATIME | (is_shared ? 0 : MS_RDONLY), text) == 0, path);

  const pid_t server = fork();
  require(server >= 0, "start the server");
  if (server == 0) {
    setsid();
    prctl(PR_SET_NAME, VOLUME_SERVER_NAME);
    try_setting("/proc/self/oom_score_adj", "-1000");
    /* Or the agent would wait for the end of its output. */
    const int nowhere = open("/", O_RDONLY);
    for (int stream = 0; stream < 3; stream++) dup2(nowhere, stream);
    /* For `killall5`, and a task's own clean-up. */
    signal(SIGTERM, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    _exit(serve_files(device, is_shared));
  }
  close(device);

  struct stat root;
  require(stat(path, &root) == 0, "read the volume");
  snprintf(text, sizeof text, "/sys/class/bdi/%u:%u/read_ahead_kb", major(root.st_dev), minor(root.st_dev));
  try_setting(text, "1024");
  return root;
}

static void mount_copy(const char *path, const char *folder) {
  make_folders(folder);
  require(chdir(folder) == 0, folder);
  make_folders("./volume");
  make_folders("./work");
  const struct stat root = mount_volume("volume", false);
  if (mkdir("changes", 0) == 0) {
    require(chown("changes", root.st_uid, root.st_gid) == 0 && chmod("changes", root.st_mode) == 0, folder);
  }
  require(mount("volume", path, "overlay", MS_NOSUID | MS_NODEV, "lowerdir=volume,upperdir=changes,workdir=work") == 0, path);
  /* The overlay has a mount of its own by now. */
  umount2("volume", MNT_DETACH);
}

int main(int count, char **arguments) {
  if (count == 3 && strcmp(arguments[1], "unmount") == 0) return umount2(arguments[2], MNT_DETACH) < 0;
  if (count < 5 || strcmp(arguments[1], "mount") != 0 || strlen(arguments[2]) != KEY_BYTES) return 2;
  link_use(arguments[2]);
  make_folders(arguments[3]);
  if (count == 6) mount_copy(arguments[3], arguments[5]);
  else mount_volume(arguments[3], strcmp(arguments[4], "shared") == 0);
  return 0;
}
