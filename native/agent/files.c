#include "files.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "folders.h"
#include "users.h"

#define MAX_ATTRIBUTE_BYTES 65536

static bool has_prefix(const char *text, const char *prefix) { return strncmp(text, prefix, strlen(prefix)) == 0; }

static void put_attributes(struct buffer *reply, const char *path, const char *prefix) {
  static char names[MAX_ATTRIBUTE_BYTES], value[MAX_ATTRIBUTE_BYTES];
  struct buffer pairs = {0};
  ssize_t names_bytes = listxattr(path, names, sizeof names);
  for (ssize_t at = 0; at < names_bytes && pairs.length < MAX_ATTRIBUTE_BYTES; at += (ssize_t)strlen(names + at) + 1) {
    ssize_t bytes = has_prefix(names + at, prefix) ? getxattr(path, names + at, value, sizeof value) : -1;
    if (bytes < 0) continue;
    put_text(&pairs, names + at + strlen(prefix));
    put_bytes(&pairs, value, (size_t)bytes);
  }
  put_bytes(reply, buffer_data(&pairs), pairs.length);
  buffer_free(&pairs);
}

static int put_entry(struct buffer *reply, const char *path, const char *name, const char *attribute_prefix) {
  struct stat own, target;
  if (lstat(path, &own) < 0) return errno;
  char resolved[PATH_MAX] = "";
  target = own;
  if (S_ISLNK(own.st_mode) && (!realpath(path, resolved) || stat(path, &target) < 0)) {
    memset(resolved, 0, sizeof resolved);
    if (readlink(path, resolved, sizeof resolved - 1) < 0) return errno;
    target.st_mode = 0;
  }
  put_text(reply, name);
  put_u32(reply, own.st_mode);
  put_u32(reply, target.st_mode);
  put_u64(reply, (uint64_t)own.st_size);
  put_u64(reply, (uint64_t)own.st_mtim.tv_sec);
  put_u32(reply, (uint32_t)own.st_mtim.tv_nsec);
  put_u32(reply, own.st_uid);
  put_u32(reply, own.st_gid);
  put_owner_names(reply, own.st_uid, own.st_gid);
  put_text(reply, resolved);
  put_attributes(reply, path, attribute_prefix);
  return 0;
}

int handle_stat(struct request *request, struct buffer *reply) {
  const char *path = take_text(request);
  const char *attribute_prefix = take_text(request);
  return request->malformed ? EPROTO : put_entry(reply, path, "", attribute_prefix);
}

/* The reply starts with the position to go on from, which is 0 at the end. */
int handle_read_directory(struct request *request, struct buffer *reply) {
  const char *path = take_text(request);
  const char *attribute_prefix = take_text(request);
  uint64_t position = take_u64(request);
  uint64_t next = 0;
  if (request->malformed) return EPROTO;
  DIR *folder = opendir(path);
  if (!folder) return errno;
  if (position) seekdir(folder, (long)position);
  put_u64(reply, next);
  for (struct dirent *entry; !next && (entry = readdir(folder));) {
    char child[PATH_MAX];
    if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0) continue;
    if (snprintf(child, sizeof child, "%s/%s", path, entry->d_name) >= (int)sizeof child) continue;
    /* An entry that has gone meanwhile is left out. */
    put_entry(reply, child, entry->d_name, attribute_prefix);
    if (reply->length >= MAX_DATA_BYTES) next = (uint64_t)telldir(folder);
  }
  memcpy(buffer_data(reply), &next, sizeof next);
  closedir(folder);
  return 0;
}

int handle_make_directory(struct request *request, struct buffer *reply) {
  (void)reply;
  const char *path = take_text(request);
  uid_t uid = take_u32(request);
  gid_t gid = take_u32(request);
  if (request->malformed) return EPROTO;
  return make_parents(path, uid, gid) || mkdir(path, 0755) < 0 || chown(path, uid, gid) < 0 ? errno : 0;
}

int handle_rename(struct request *request, struct buffer *reply) {
  (void)reply;
  const char *from = take_text(request);
  const char *to = take_text(request);
  uid_t uid = take_u32(request);
  gid_t gid = take_u32(request);
  if (request->malformed) return EPROTO;
  struct stat source;
  return lstat(from, &source) < 0 || make_parents(to, uid, gid) || rename(from, to) < 0 ? errno : 0;
}

int handle_remove(struct request *request, struct buffer *reply) {
  (void)reply;
  const char *path = take_text(request);
  if (request->malformed) return EPROTO;
  return remove_tree(path) < 0 && errno != ENOENT ? errno : 0;
}

int handle_set_mode(struct request *request, struct buffer *reply) {
  (void)reply;
  const char *path = take_text(request);
  mode_t mode = take_u32(request);
  if (request->malformed) return EPROTO;
  return chmod(path, mode) < 0 ? errno : 0;
}

/* Replaces every extended attribute that has the prefix. */
int handle_set_attributes(struct request *request, struct buffer *reply) {
  (void)reply;
  static char names[MAX_ATTRIBUTE_BYTES];
  const char *path = take_text(request);
  const char *prefix = take_text(request);
  if (request->malformed) return EPROTO;
  ssize_t names_bytes = listxattr(path, names, sizeof names);
  for (ssize_t at = 0; at < names_bytes; at += (ssize_t)strlen(names + at) + 1) {
    if (has_prefix(names + at, prefix) && removexattr(path, names + at) < 0) return errno;
  }
  while (request->next < request->end) {
    char name[XATTR_NAME_MAX + 1];
    const char *suffix = take_text(request);
    size_t bytes;
    const uint8_t *value = take_bytes(request, &bytes);
    if (request->malformed) return EPROTO;
    if (snprintf(name, sizeof name, "%s%s", prefix, suffix) >= (int)sizeof name) return ENAMETOOLONG;
    if (setxattr(path, name, value, bytes, 0) < 0) return errno;
  }
  return 0;
}

int handle_disk_usage(struct request *request, struct buffer *reply) {
  const char *path = take_text(request);
  if (request->malformed) return EPROTO;
  struct statvfs usage;
  if (statvfs(path, &usage) < 0) return errno;
  put_u64(reply, usage.f_blocks * usage.f_frsize);
  put_u64(reply, (usage.f_blocks - usage.f_bfree) * usage.f_frsize);
  put_u64(reply, usage.f_bavail * usage.f_frsize);
  return 0;
}

int handle_sync(struct request *request, struct buffer *reply) {
  (void)request, (void)reply;
  sync();
  return 0;
}
