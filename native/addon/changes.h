// A copy of a stopped VM's dirty pages, after which it may run on, and the layer that is then made of those that changed.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "image.h"

namespace coppice {

// Dirty guest pages that lie in one piece in the VMM.
struct DirtyRun {
  uint64_t address, page, pages;
};

// In place of a page of the new layer. The same as in native/addon.ts.
constexpr uint32_t kZeros = UINT32_MAX, kUnchanged = UINT32_MAX - 1;

// Memory for many pages. One is kept for the next user, since faulting it in takes longer than filling it.
class PageBuffer {
 public:
  explicit PageBuffer(uint64_t pages);
  PageBuffer(const PageBuffer&) = delete;
  ~PageBuffer();
  char* page(uint64_t index) const { return data_ + index * kPageBytes; }

 private:
  uint64_t bytes_;
  char* data_;
};

class PageCopy {
 public:
  PageCopy(pid_t pid, const std::vector<DirtyRun>& dirty, Disk& disk, const PageRuns& diskRuns);

  // Makes the layer: the disk's pages end to end, then each dirty page that is neither zeros nor what `before` has there.
  // Returns sorted triples of (page, page count, page in the layer or one of the above) that cover the dirty pages.
  std::vector<uint32_t> writeChanges(const std::string& path, const Image& before) const;

 private:
  const uint64_t diskPages_;
  // The guest page of each that follows the disk's.
  const std::vector<uint32_t> pages_;
  PageBuffer buffer_;
};

}  // namespace coppice
