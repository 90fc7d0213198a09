#include <fcntl.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <utility>

#include "mount_state.h"

namespace coppice::mount {
namespace {

constexpr double kAttributeSeconds = 1e9;
constexpr unsigned kMaxBackgroundRequests = 4096;

std::shared_ptr<File> fileAt(fuse_ino_t inode) {
  std::lock_guard lock(state.mutex);
  auto found = state.byInode.find(inode);
  return found == state.byInode.end() ? nullptr : found->second.lock();
}

std::shared_ptr<File>& openFile(fuse_file_info* info) { return *reinterpret_cast<std::shared_ptr<File>*>(info->fh); }

struct stat attributesOf(const File& file) {
  struct stat attributes {};
  attributes.st_ino = file.inode;
  attributes.st_mode = S_IFREG | 0600;
  attributes.st_nlink = 1;
  attributes.st_size = static_cast<off_t>(file.image->bytes());
  attributes.st_blocks = attributes.st_size / 512;
  attributes.st_blksize = kPageBytes;
  return attributes;
}

void onInit(void*, fuse_conn_info* connection) {
  connection->max_background = kMaxBackgroundRequests;
  connection->congestion_threshold = kMaxBackgroundRequests;
  connection->want &= ~static_cast<unsigned>(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_SPLICE_READ);
}

void onLookup(fuse_req_t handle, fuse_ino_t, const char* name) {
  // The entry's timeout stays 0, since a name can be withdrawn and exposed again.
  fuse_entry_param entry{};
  {
    std::lock_guard lock(state.mutex);
    if (auto found = state.named.find(name); found != state.named.end()) {
      entry.ino = found->second->inode;
      entry.attr = attributesOf(*found->second);
      entry.attr_timeout = kAttributeSeconds;
    }
  }
  if (entry.ino) fuse_reply_entry(handle, &entry);
  else fuse_reply_err(handle, ENOENT);
}

void onGetattr(fuse_req_t handle, fuse_ino_t inode, fuse_file_info*) {
  struct stat attributes {};
  if (inode == FUSE_ROOT_ID) {
    attributes.st_ino = inode;
    attributes.st_mode = S_IFDIR | 0700;
    attributes.st_nlink = 2;
  } else if (auto file = fileAt(inode)) {
    attributes = attributesOf(*file);
  }
  if (attributes.st_ino) fuse_reply_attr(handle, &attributes, kAttributeSeconds);
  else fuse_reply_err(handle, ENOENT);
}

void onOpen(fuse_req_t handle, fuse_ino_t inode, fuse_file_info* info) {
  auto file = fileAt(inode);
  if (!file) return void(fuse_reply_err(handle, ENOENT));
  // The guest caches its own disk. Siblings share the cache of a memory file.
  info->direct_io = file->disk != nullptr;
  info->keep_cache = file->disk == nullptr;
  auto* kept = new std::shared_ptr<File>(file);
  info->fh = reinterpret_cast<uint64_t>(kept);
  if (fuse_reply_open(handle, info) != 0) delete kept;
}

void onRelease(fuse_req_t handle, fuse_ino_t, fuse_file_info* info) {
  delete &openFile(info);
  fuse_reply_err(handle, 0);
}

void onRead(fuse_req_t handle, fuse_ino_t, size_t bytes, off_t at, fuse_file_info* info) {
  auto file = openFile(info);
  const uint64_t size = file->image->bytes(), offset = std::min(static_cast<uint64_t>(at), size);
  state.reads.fetch_add(1, std::memory_order_relaxed);
  bytes = std::min<uint64_t>(bytes, size - offset);
  noteRead(*file, offset, bytes);
  Request request{handle, file, offset, bytes, nullptr, {}};
  if (refuseWhileObserved(*file, request)) fuse_reply_err(handle, EIO);
  else serve(std::move(request));
}

void onWrite(fuse_req_t handle, fuse_ino_t, const char* data, size_t bytes, off_t at, fuse_file_info* info) {
  auto file = openFile(info);
  const auto offset = static_cast<uint64_t>(at);
  if (!file->disk) fuse_reply_err(handle, EROFS);
  else if (offset + bytes > file->image->bytes()) fuse_reply_err(handle, ENOSPC);
  else serve({handle, file, offset, bytes, data, {}});
}

// A disk is synced when its snapshot is saved; nothing else could ever read it back.
void onFsync(fuse_req_t handle, fuse_ino_t, int, fuse_file_info*) { fuse_reply_err(handle, 0); }

// QEMU punches holes in a memory file for free pages. Obeying would corrupt every sibling.
void onFallocate(fuse_req_t handle, fuse_ino_t, int, off_t, off_t, fuse_file_info* info) {
  fuse_reply_err(handle, openFile(info)->disk ? EOPNOTSUPP : 0);
}

void serveForever(fuse_session* session) {
  fuse_buf buffer{};
  for (;;) {
    int received = fuse_session_receive_buf(session, &buffer);
    if (received == -EINTR) continue;
    if (received <= 0) break;
    fuse_session_process_buf(session, &buffer);
  }
  fprintf(stderr, "storage: the FUSE mount has gone\n");
  _exit(EXIT_FAILURE);
}

}  // namespace

void start(const std::string& mountPoint, unsigned threads, Listeners listeners) {
  if (state.listeners.onMiss) throw std::logic_error("already mounted");
  fuse_lowlevel_ops operations{};
  operations.init = onInit;
  operations.lookup = onLookup;
  operations.getattr = onGetattr;
  operations.open = onOpen;
  operations.release = onRelease;
  operations.read = onRead;
  operations.write = onWrite;
  operations.fsync = onFsync;
  operations.fallocate = onFallocate;
  // Only root can reach the mount point. A VMM is shown its own two files.
  char program[] = "coppice", options[] = "-ofsname=coppice,subtype=coppice,noatime,allow_other";
  char* argv[] = {program, options};
  fuse_args arguments = FUSE_ARGS_INIT(2, argv);
  fuse_session* session = fuse_session_new(&arguments, &operations, sizeof operations, nullptr);
  fuse_opt_free_args(&arguments);
  if (!session || fuse_session_mount(session, mountPoint.c_str()) != 0) {
    throw std::runtime_error("cannot mount FUSE on " + mountPoint);
  }
  state.listeners = std::move(listeners);
  for (unsigned i = 0; i < threads; i++) std::thread(serveForever, session).detach();
}

uint64_t expose(const std::string& name, std::shared_ptr<const Image> image, std::shared_ptr<Disk> disk) {
  std::lock_guard lock(state.mutex);
  if (state.named.contains(name)) throw std::logic_error(name + " is already exposed");
  std::erase_if(state.byInode, [](const auto& entry) { return entry.second.expired(); });
  auto file = std::shared_ptr<File>(new File{name, state.nextInode++, std::move(image), std::move(disk)});
  state.named[name] = file;
  state.byInode[file->inode] = file;
  return file->inode;
}

void withdraw(const std::string& name) {
  std::shared_ptr<File> file;
  {
    std::lock_guard lock(state.mutex);
    auto entry = state.named.extract(name);
    if (entry.empty()) return;
    file = entry.mapped();
    file->withdrawn = true;
  }
  failAll(file);
}

std::shared_ptr<File> diskNamed(const std::string& name) {
  std::lock_guard lock(state.mutex);
  auto found = state.named.find(name);
  if (found == state.named.end() || !found->second->disk) throw std::invalid_argument("no disk named " + name);
  return found->second;
}

std::shared_ptr<Disk> findDisk(const std::string& name) { return diskNamed(name)->disk; }

DiskState diskState(const std::string& name) {
  const auto file = diskNamed(name);
  std::lock_guard lock(state.mutex);
  DiskState found{std::nullopt, file->disk->writtenBytes(), file->fault};
  if (auto since = file->heldSince.lock()) found.heldFor = duration_cast<std::chrono::milliseconds>(Clock::now() - *since);
  return found;
}

}  // namespace coppice::mount
