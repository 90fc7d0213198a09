// The FUSE mount: one flat folder of images and disks, served from threads of its own.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "image.h"

namespace coppice::mount {

// Both are called from any thread. A request that waits holds no thread.
struct Listeners {
  // The request waits until `retry`.
  std::function<void(const Miss&)> onMiss;
  // A disk has begun to hold requests: a write that found no room, until `retryWrites`, or any that failed, until `failDisk`.
  // An I/O error would end the guest's file system, so its VMM gets none while it lives.
  std::function<void(const std::string& name)> onHold;
};

struct DiskState {
  // How long it has been holding requests, if it is.
  std::optional<std::chrono::milliseconds> heldFor;
  uint64_t writtenBytes;
  // Why a request failed. Empty if none has.
  std::string fault;
};

void start(const std::string& mountPoint, unsigned threads, Listeners listeners);

// Without a disk the file is a memory file: cached by the kernel, and never changed. Returns its inode.
uint64_t expose(const std::string& name, std::shared_ptr<const Image> image, std::shared_ptr<Disk> disk);
// Removes the name. A process that has the file open keeps it, but no longer waits for misses.
void withdraw(const std::string& name);
std::shared_ptr<Disk> findDisk(const std::string& name);
DiskState diskState(const std::string& name);
// Pairs of (first page, page count), in the order in which the disk was read. Only its first reads are kept.
std::vector<uint32_t> firstReads(const std::string& name);
// From now on, what the kernel reads of this memory file on a guess waits for no miss, unless it is among these pages.
void expectReads(const std::string& name, const PageRuns& runs);
// While that disk lasts, the kernel's guesses are refused altogether, so that only pages which are touched get cached.
void observe(const std::string& name, const std::string& diskName);
// Tries each write that is held for lack of room once more.
void retryWrites();
// Fails every request of the disk that is held or waits.
void failDisk(const std::string& name);

// How many reads have been asked for, and how many of them had to wait.
std::pair<uint64_t, uint64_t> countReads();

// Whether a request waits for this page.
bool isAwaited(const std::string& layerPath, uint64_t page);
// Serves the requests that waited for pages which this layer now has.
void retry(const Layer& layer);
// Fails the requests that wait for pages which this layer can never have.
void fail(const Layer& layer, uint64_t firstPage, uint64_t pages);

}  // namespace coppice::mount
