#include "mount.h"

#define FUSE_USE_VERSION 35
#include <fcntl.h>
#include <fuse_lowlevel.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <unordered_map>
#include <utility>

namespace coppice::mount {
namespace {

constexpr double kAttributeSeconds = 1e9;
constexpr unsigned kMaxBackgroundRequests = 4096;
constexpr size_t kMaxNotedReads = 1024;

using Clock = std::chrono::steady_clock;

struct File {
  std::string name;
  uint64_t inode;
  std::shared_ptr<const Image> image;
  std::shared_ptr<Disk> disk;
  bool withdrawn = false;
  // Kept alive by the requests that are held, also while they are being tried again.
  std::weak_ptr<Clock::time_point> heldSince{};
  std::string fault{};
  // Of a disk.
  std::atomic<uint64_t> reads{0};
  std::vector<uint32_t> firstReads{};
  // Of a memory file with a working set: the pages of that, and those of each read that has been refused.
  std::vector<bool> mustServe{};
  // The disk of a VM that must get no page which it has not touched.
  std::weak_ptr<File> observed{};
};

struct Request {
  fuse_req_t handle;
  std::shared_ptr<File> file;
  uint64_t offset;
  size_t bytes;
  // Set for a write. It points into libfuse's buffer, or into `saved` once the request has waited.
  const char* data;
  std::vector<char> saved;
  bool hasWaited = false;
  std::shared_ptr<Clock::time_point> heldSince{};
};

struct Waiting {
  Miss miss;
  Request request;
};

// Never destroyed, because the serving threads outlive static destructors.
struct State {
  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<File>> named;
  std::unordered_map<uint64_t, std::weak_ptr<File>> byInode;
  std::list<Waiting> waiting;
  std::list<Request> held;
  std::atomic<uint64_t> reads{0}, readsThatWaited{0};
  uint64_t nextInode = FUSE_ROOT_ID + 1;
  Listeners listeners;
}& state = *new State;

std::shared_ptr<File> fileAt(fuse_ino_t inode) {
  std::lock_guard lock(state.mutex);
  auto found = state.byInode.find(inode);
  return found == state.byInode.end() ? nullptr : found->second.lock();
}

std::shared_ptr<File>& openFile(fuse_file_info* info) { return *reinterpret_cast<std::shared_ptr<File>*>(info->fh); }

std::shared_ptr<File> diskNamed(const std::string& name) {
  std::lock_guard lock(state.mutex);
  auto found = state.named.find(name);
  if (found == state.named.end() || !found->second->disk) throw std::invalid_argument("no disk named " + name);
  return found->second;
}

// Needs the state's lock.
File& memoryWithoutGuesses(const std::string& name) {
  auto found = state.named.find(name);
  if (found == state.named.end() || found->second->disk) throw std::invalid_argument("no memory file named " + name);
  found->second->mustServe.resize(found->second->image->bytes() / kPageBytes);
  return *found->second;
}

template <typename Entry, typename Test>
std::list<Entry> take(std::list<Entry>& entries, Test matches) {
  std::list<Entry> taken;
  std::lock_guard lock(state.mutex);
  for (auto next = entries.begin(); next != entries.end();) {
    auto current = next++;
    if (matches(*current)) taken.splice(taken.end(), entries, current);
  }
  return taken;
}

// A killed VMM cannot exit while one of its requests is unanswered.
void failAll(const std::shared_ptr<File>& file) {
  for (Waiting& waiting : take(state.waiting, [&](const Waiting& entry) { return entry.request.file == file; })) {
    fuse_reply_err(waiting.request.handle, EIO);
  }
  for (Request& request : take(state.held, [&](const Request& entry) { return entry.file == file; })) {
    fuse_reply_err(request.handle, EIO);
  }
}

void saveData(Request& request) {
  if (!request.data || !request.saved.empty()) return;
  request.saved.assign(request.data, request.data + request.bytes);
  request.data = request.saved.data();
}

// `fault` is empty for a write that only lacks room.
void holdOrFail(Request request, const std::string& fault) {
  const auto file = request.file;
  std::unique_lock lock(state.mutex);
  if (!file->disk || file->withdrawn) {
    lock.unlock();
    if (!file->disk) fprintf(stderr, "storage: %s: %s\n", file->name.c_str(), fault.c_str());
    return void(fuse_reply_err(request.handle, EIO));
  }
  if (file->fault.empty()) file->fault = fault;
  request.heldSince = file->heldSince.lock();
  const bool isNews = !request.heldSince || !file->fault.empty();
  if (!request.heldSince) file->heldSince = request.heldSince = std::make_shared<Clock::time_point>(Clock::now());
  saveData(request);
  state.held.push_back(std::move(request));
  lock.unlock();
  if (isNews) state.listeners.onHold(file->name);
}

std::optional<Miss> attempt(Request& request) {
  File& file = *request.file;
  if (request.data) {
    if (auto miss = file.disk->write(request.data, request.bytes, request.offset)) return miss;
    fuse_reply_write(request.handle, request.bytes);
    return std::nullopt;
  }
  thread_local std::vector<char> buffer(kPageBytes);
  if (buffer.size() < request.bytes) buffer.resize(request.bytes);
  auto miss = file.disk ? file.disk->read(buffer.data(), request.bytes, request.offset)
                        : file.image->read(buffer.data(), request.bytes, request.offset);
  if (!miss) fuse_reply_buf(request.handle, buffer.data(), request.bytes);
  return miss;
}

// Around each fault the kernel reads pages that nobody has asked for, which are not worth a request to the store. When such
// a read fails, the kernel asks again for what it needs and no more. So no page is refused twice. Needs the state's lock.
bool refuseAsGuess(File& file, const Request& request) {
  if (file.mustServe.empty() || request.bytes <= kPageBytes) return false;
  const auto first = file.mustServe.begin() + static_cast<ptrdiff_t>(request.offset / kPageBytes);
  const auto end = first + static_cast<ptrdiff_t>(request.bytes / kPageBytes);
  if (std::find(first, end, false) == end) return false;
  std::fill(first, end, true);
  return true;
}

void serve(Request request) try {
  while (auto miss = attempt(request)) {
    {
      std::unique_lock lock(state.mutex);
      if (request.file->withdrawn) throw std::system_error(EIO, std::generic_category(), "read a withdrawn file");
      // Checked under the lock that `retry` takes, so that a page which just arrived is not waited for.
      if (miss->layer->has(miss->page)) continue;
      if (refuseAsGuess(*request.file, request)) {
        lock.unlock();
        return void(fuse_reply_err(request.handle, EIO));
      }
      saveData(request);
      request.heldSince.reset();
      if (!request.data && !std::exchange(request.hasWaited, true)) state.readsThatWaited++;
      state.waiting.push_back({*miss, std::move(request)});
    }
    return state.listeners.onMiss(*miss);
  }
} catch (const std::system_error& error) {
  const bool mayPass = request.data && isLackOfRoom(error);
  holdOrFail(std::move(request), mayPass ? "" : error.what());
}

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

void noteRead(File& file, uint64_t offset, uint64_t bytes) {
  if (!file.disk || bytes == 0 || file.reads.fetch_add(1, std::memory_order_relaxed) >= kMaxNotedReads) return;
  const uint64_t first = offset / kPageBytes, last = (offset + bytes - 1) / kPageBytes;
  std::lock_guard lock(state.mutex);
  file.firstReads.insert(file.firstReads.end(), {static_cast<uint32_t>(first), static_cast<uint32_t>(last - first + 1)});
}

bool refuseWhileObserved(File& file, const Request& request) {
  if (file.disk) return false;
  std::lock_guard lock(state.mutex);
  return !file.observed.expired() && refuseAsGuess(file, request);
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

std::shared_ptr<Disk> findDisk(const std::string& name) { return diskNamed(name)->disk; }

DiskState diskState(const std::string& name) {
  const auto file = diskNamed(name);
  std::lock_guard lock(state.mutex);
  DiskState found{std::nullopt, file->disk->writtenBytes(), file->fault};
  if (auto since = file->heldSince.lock()) found.heldFor = duration_cast<std::chrono::milliseconds>(Clock::now() - *since);
  return found;
}

std::vector<uint32_t> firstReads(const std::string& name) {
  const auto file = diskNamed(name);
  std::lock_guard lock(state.mutex);
  return file->firstReads;
}

void observe(const std::string& name, const std::string& diskName) {
  const auto disk = diskNamed(diskName);
  std::lock_guard lock(state.mutex);
  memoryWithoutGuesses(name).observed = disk;
}

void expectReads(const std::string& name, const PageRuns& runs) {
  std::lock_guard lock(state.mutex);
  File& file = memoryWithoutGuesses(name);
  for (size_t i = 0; i + 1 < runs.size(); i += 2) {
    if (uint64_t{runs[i]} + runs[i + 1] > file.mustServe.size()) throw std::out_of_range("expect reads outside " + name);
    std::fill_n(file.mustServe.begin() + runs[i], runs[i + 1], true);
  }
}

void retryWrites() {
  auto held = take(state.held, [](const Request& entry) { return entry.file->fault.empty(); });
  for (Request& request : held) serve(std::move(request));
}

void failDisk(const std::string& name) { failAll(diskNamed(name)); }

std::pair<uint64_t, uint64_t> countReads() {
  const uint64_t waited = state.readsThatWaited;
  return {state.reads, waited};
}

bool isAwaited(const std::string& layerPath, uint64_t page) {
  std::lock_guard lock(state.mutex);
  return std::any_of(state.waiting.begin(), state.waiting.end(), [&](const Waiting& entry) {
    return entry.miss.page == page && entry.miss.layer->path() == layerPath;
  });
}

void retry(const Layer& layer) {
  auto arrived = [&](const Waiting& entry) {
    return entry.miss.layer.get() == &layer && entry.miss.layer->has(entry.miss.page);
  };
  for (Waiting& waiting : take(state.waiting, arrived)) serve(std::move(waiting.request));
}

void fail(const Layer& layer, uint64_t firstPage, uint64_t pages) {
  auto doomed = [&](const Waiting& entry) {
    return entry.miss.layer.get() == &layer && entry.miss.page >= firstPage && entry.miss.page - firstPage < pages;
  };
  for (Waiting& waiting : take(state.waiting, doomed)) {
    holdOrFail(std::move(waiting.request), "its data is damaged or missing in the store");
  }
}

}  // namespace coppice::mount
