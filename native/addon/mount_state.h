// What the parts of the mount share: mount.cc speaks FUSE, mount_requests.cc serves reads and writes or makes them wait,
// and mount_guesses.cc tells the kernel's guesses from the pages that a guest touches.
#pragma once

#define FUSE_USE_VERSION 35
#include <fuse_lowlevel.h>

#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>

#include "mount.h"

namespace coppice::mount {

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

struct State {
  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<File>> named;
  std::unordered_map<uint64_t, std::weak_ptr<File>> byInode;
  std::list<Waiting> waiting;
  std::list<Request> held;
  std::atomic<uint64_t> reads{0}, readsThatWaited{0};
  uint64_t nextInode = FUSE_ROOT_ID + 1;
  Listeners listeners;
};

// Never destroyed, because the serving threads outlive static destructors.
inline State& state = *new State;

std::shared_ptr<File> diskNamed(const std::string& name);

// Answers it now, or once what it waits for has come.
void serve(Request request);
// A killed VMM cannot exit while one of its requests is unanswered.
void failAll(const std::shared_ptr<File>& file);

void noteRead(File& file, uint64_t offset, uint64_t bytes);
// Needs the state's lock.
bool refuseAsGuess(File& file, const Request& request);
bool refuseWhileObserved(File& file, const Request& request);

}  // namespace coppice::mount
