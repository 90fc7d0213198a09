#include "files.h"

#define FUSE_USE_VERSION 31
#include <errno.h>
#include <fuse.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "link.h"

/* As in domain/volumes/volume.ts. */
#define VOLUME_BYTES (1ull << 40)
#define LIST_BYTES (256 << 10)
#define FOR_EVER 1e9

static bool is_shared;

struct open_file {
  /* Of a shared mount, where another sandbox can put a new file at the same path. */
  int64_t inode;
  /* Of a write that had been put off. */
  int error;
};

/* Writes that follow each other are sent as one, when their block is full or anything else is asked. */
static struct {
  struct open_file *file;
  char path[PATH_MAX], data[BLOCK_BYTES];
  off_t offset;
  size_t bytes;
} gathered;

static struct open_file *file_of(const struct fuse_file_info *info) { return (struct open_file *)(uintptr_t)info->fh; }

static void send_gathered(void) {
  if (gathered.bytes == 0) return;
  const struct call call = {WRITE, gathered.path, {gathered.offset, 0, gathered.file->inode}, gathered.data, gathered.bytes};
  ssize_t result = link_call(&call, NULL, 0);
  if (result < 0) gathered.file->error = (int)result;
  gathered.bytes = 0;
}

static int ask(struct call call, void *answer, size_t room) {
  send_gathered();
  if (!call.path) return -ESTALE;
  return strlen(call.path) < PATH_MAX ? (int)link_call(&call, answer, room) : -ENAMETOOLONG;
}

static int tell(struct call call) { return ask(call, NULL, 0); }

static struct timespec time_of(int64_t ms) { return (struct timespec){ms / 1000, ms % 1000 * 1000000}; }

static struct stat status_of(const struct entry *entry) {
  /* One link for a folder too, which tells `find` that the count means nothing. */
  return (struct stat){.st_ino = (ino_t)entry->inode, .st_mode = (mode_t)entry->mode, .st_nlink = 1,
                       .st_uid = (uid_t)entry->uid, .st_gid = (gid_t)entry->gid, .st_size = entry->size,
                       .st_blocks = (entry->size + 511) / 512, .st_atim = time_of(entry->atime),
                       .st_mtim = time_of(entry->mtime), .st_ctim = time_of(entry->ctime)};
}

static int get_status(const char *path, struct stat *status, struct fuse_file_info *info) {
  struct entry entry;
  int result = ask((struct call){.operation = STAT, .path = path}, &entry, sizeof entry);
  if (result < 0) return result;
  /* Or a reader would take the new file's size for the end of its own. */
  if (info && is_shared && file_of(info)->inode != entry.inode) return -ESTALE;
  *status = status_of(&entry);
  return 0;
}

static int list(const char *path, void *listing, fuse_fill_dir_t add, off_t offset, struct fuse_file_info *info,
                enum fuse_readdir_flags flags) {
  (void)offset, (void)info, (void)flags;
  static char page[LIST_BYTES];
  char after[NAME_MAX + 1] = "";
  add(listing, ".", NULL, 0, 0);
  add(listing, "..", NULL, 0, 0);
  for (;;) {
    int bytes = ask((struct call){LIST, path, {0}, after, strlen(after)}, page, sizeof page);
    if (bytes <= 0) return bytes;
    for (const char *at = page; at < page + bytes; at += sizeof(struct entry) + strlen(after) + 1) {
      struct entry entry;
      memcpy(&entry, at, sizeof entry);
      snprintf(after, sizeof after, "%.255s", at + sizeof entry);
      const struct stat status = status_of(&entry);
      if (add(listing, after, &status, 0, 0)) return -ENOMEM;
    }
  }
}

static int read_file(const char *path, char *data, size_t bytes, off_t offset, struct fuse_file_info *info) {
  return ask((struct call){READ, path, {offset, (int64_t)bytes, file_of(info)->inode}, NULL, 0}, data, bytes);
}

static int read_link(const char *path, char *target, size_t room) {
  char found[PATH_MAX];
  int bytes = ask((struct call){.operation = READ_LINK, .path = path}, found, sizeof found);
  if (bytes < 0) return bytes;
  snprintf(target, room, "%.*s", bytes, found);
  return 0;
}

static int make(const char *path, mode_t mode, const char *target) {
  const struct fuse_context *caller = fuse_get_context();
  return tell((struct call){MAKE, path, {mode, caller->uid, caller->gid}, target, strlen(target)});
}

static int make_folder(const char *path, mode_t mode) { return make(path, S_IFDIR | mode, ""); }
static int make_link(const char *target, const char *path) { return make(path, S_IFLNK | 0777, target); }

static int resize(const char *path, off_t size, struct fuse_file_info *info) {
  return tell((struct call){TRUNCATE, path, {size, 0, info ? file_of(info)->inode : 0}, NULL, 0});
}

static int open_file(const char *path, struct fuse_file_info *info) {
  struct stat status = {0};
  int result = info->flags & O_TRUNC ? resize(path, 0, NULL) : 0;
  if (result == 0 && is_shared) result = get_status(path, &status, NULL);
  if (result < 0) return result;
  struct open_file *file = malloc(sizeof *file);
  if (!file) return -ENOMEM;
  *file = (struct open_file){.inode = (int64_t)status.st_ino};
  info->fh = (uintptr_t)file;
  return 0;
}

static int create_file(const char *path, mode_t mode, struct fuse_file_info *info) {
  int result = make(path, S_IFREG | mode, "");
  if (result == 0) info->flags &= ~O_TRUNC;
  /* Another sandbox has made it since the kernel looked. */
  else if (result != -EEXIST || info->flags & O_EXCL) return result;
  return open_file(path, info);
}

static int write_file(const char *path, const char *data, size_t bytes, off_t offset, struct fuse_file_info *info) {
  if (!path || strlen(path) >= PATH_MAX) return -ESTALE;
  for (size_t done = 0; done < bytes;) {
    const off_t at = offset + (off_t)done;
    if (gathered.file != file_of(info) || gathered.offset + (off_t)gathered.bytes != at) send_gathered();
    if (gathered.bytes == 0) {
      gathered.file = file_of(info);
      gathered.offset = at;
      strcpy(gathered.path, path);
    }
    const size_t room = BLOCK_BYTES - (size_t)(at % BLOCK_BYTES), piece = bytes - done < room ? bytes - done : room;
    memcpy(gathered.data + gathered.bytes, data + done, piece);
    gathered.bytes += piece;
    done += piece;
    if (piece == room) send_gathered();
  }
  return file_of(info)->error ? file_of(info)->error : (int)bytes;
}

static int flush_file(const char *path, struct fuse_file_info *info) {
  (void)path;
  send_gathered();
  return file_of(info)->error;
}

static int sync_file(const char *path, int is_data_only, struct fuse_file_info *info) {
  (void)is_data_only;
  return flush_file(path, info);
}

static int release_file(const char *path, struct fuse_file_info *info) {
  flush_file(path, info);
  free(file_of(info));
  return 0;
}

static int set_mode(const char *path, mode_t mode, struct fuse_file_info *info) {
  (void)info;
  return tell((struct call){SET_ATTRIBUTES, path, {mode, -1, -1, -1, -1}, NULL, 0});
}

static int64_t id_of(uint32_t id) { return id == UINT32_MAX ? -1 : (int64_t)id; }

static int set_owner(const char *path, uid_t uid, gid_t gid, struct fuse_file_info *info) {
  (void)info;
  return tell((struct call){SET_ATTRIBUTES, path, {-1, id_of(uid), id_of(gid), -1, -1}, NULL, 0});
}

static int64_t ms_of(struct timespec time) {
  if (time.tv_nsec == UTIME_OMIT) return -1;
  if (time.tv_nsec == UTIME_NOW) clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec < 0 ? 0 : time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static int set_times(const char *path, const struct timespec times[2], struct fuse_file_info *info) {
  (void)info;
  return tell((struct call){SET_ATTRIBUTES, path, {-1, -1, -1, ms_of(times[0]), ms_of(times[1])}, NULL, 0});
}

static int remove_entry(const char *path) { return tell((struct call){.operation = REMOVE, .path = path}); }

static int rename_entry(const char *from, const char *to, unsigned flags) {
  if (flags & ~(unsigned)RENAME_NOREPLACE) return -EINVAL;
  return tell((struct call){RENAME, from, {!flags}, to, strlen(to)});
}

/* Programs refuse to write where they see no room. The host enforces the real limit. */
static int describe(const char *path, struct statvfs *status) {
  (void)path;
  const fsblkcnt_t blocks = VOLUME_BYTES / 4096;
  *status = (struct statvfs){.f_bsize = 4096, .f_blocks = blocks, .f_bfree = blocks, .f_bavail = blocks, .f_namemax = NAME_MAX};
  return 0;
}

/* Any other mount is of one version, so the kernel may keep whatever it has read. */
static void *configure(struct fuse_conn_info *connection, struct fuse_config *config) {
  config->use_ino = 1;
  config->kernel_cache = !is_shared;
  config->entry_timeout = config->negative_timeout = config->attr_timeout = is_shared ? 0 : FOR_EVER;
  /* The first would cost a call for each read, and without the second the kernel clears set-id bits itself. */
  connection->want &= ~(unsigned)(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_HANDLE_KILLPRIV | FUSE_CAP_READDIRPLUS);
  return NULL;
}

/* See the Makefile. */
void *__wrap_dlopen(const char *path, int flags) {
  (void)path, (void)flags;
  return NULL;
}

int serve_files(int device, bool is_mount_shared) {
  static const struct fuse_operations operations = {
      .init = configure,    .getattr = get_status,  .readdir = list,         .read = read_file,     .readlink = read_link,
      .mkdir = make_folder, .symlink = make_link,   .truncate = resize,      .open = open_file,     .create = create_file,
      .write = write_file,  .flush = flush_file,    .fsync = sync_file,      .release = release_file, .chmod = set_mode,
      .chown = set_owner,   .utimens = set_times,   .unlink = remove_entry,  .rmdir = remove_entry, .rename = rename_entry,
      .statfs = describe};
  is_shared = is_mount_shared;
  char opened[32];
  snprintf(opened, sizeof opened, "/dev/fd/%d", device);
  struct fuse_args arguments = FUSE_ARGS_INIT(1, ((char *[]){"volume", NULL}));
  struct fuse *fuse = fuse_new(&arguments, &operations, sizeof operations, NULL);
  return fuse && fuse_mount(fuse, opened) == 0 && fuse_loop(fuse) == 0 ? 0 : 1;
}
