/*
 * Loaded into a QEMU that will restore a snapshot. It does two things to QEMU's memory file.
 *
 * QEMU maps its memory as it starts, which may be long before anyone knows the snapshot. So it gets an empty stand-in.
 * The real file is in the jail by the time that QEMU is told to open its disk, and is then mapped in that one's place.
 *
 * Before 8.2 QEMU opens a memory file for writing even to map it privately, and whoever has such a descriptor can
 * change the page cache that other sandboxes share. The jail's mount is read-only; this lets QEMU live with that.
 */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static int memory = -1;

/* How QEMU has mapped the stand-in. The length is 0 before that, and again once the real file is there. */
static struct {
  void *address;
  size_t length;
  int protection, flags;
} stand_in;

int __open64_2(const char *path, int flags);

static void *map(void *address, size_t length, int protection, int flags, int file, off64_t offset) {
  return (void *)syscall(SYS_mmap, address, length, protection, flags, file, offset);
}

void *mmap64(void *address, size_t length, int protection, int flags, int file, off64_t offset) {
  static int is_noted;
  void *mapped = map(address, length, protection, flags, file, offset);
  if (!is_noted && memory >= 0 && file == memory && protection != PROT_NONE && mapped != MAP_FAILED) {
    is_noted = 1;
    stand_in = (typeof(stand_in)){mapped, length, protection, flags};
  }
  return mapped;
}

static int replace_stand_in(void) {
  int real = (int)syscall(SYS_openat, AT_FDCWD, "memory", O_RDONLY | O_CLOEXEC, 0);
  if (real < 0) return -1;
  int result = dup3(real, memory, O_CLOEXEC);
  close(real);
  if (result < 0) return -1;
  if (lseek64(memory, 0, SEEK_END) < (off64_t)stand_in.length) return errno = EINVAL, -1;
  if (map(stand_in.address, stand_in.length, stand_in.protection, stand_in.flags | MAP_FIXED, memory, 0) == MAP_FAILED) {
    return -1;
  }
  /* What QEMU asks for all of a guest's memory. Like QEMU, this does without whatever the kernel lacks. */
  static const int advice[] = {MADV_MERGEABLE, MADV_HUGEPAGE, MADV_DONTFORK};
  for (size_t i = 0; i < sizeof advice / sizeof *advice; i++) madvise(stand_in.address, stand_in.length, advice[i]);
  stand_in.length = 0;
  return 0;
}

static int open_file(const char *path, int flags, mode_t mode) {
  if (strcmp(path, "memory") == 0) return memory = memfd_create("stand-in", MFD_CLOEXEC);
  if (strcmp(path, "disk") == 0 && stand_in.length > 0 && replace_stand_in() < 0) return -1;
  return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int __open64_2(const char *path, int flags) { return open_file(path, flags, 0); }

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return open_file(path, flags, mode);
}

/* QEMU punches a hole for free pages, and gives them back to the host only if that succeeds. */
int fallocate64(int file, int mode, off64_t offset, off64_t length) {
  return file == memory ? 0 : (int)syscall(SYS_fallocate, file, mode, offset, length);
}
