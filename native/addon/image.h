// The two kinds of file that VMMs open: an immutable image, and a disk that is written on top of one.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <vector>

#include "layer.h"
#include "page_runs.h"

namespace coppice {

// The same four numbers as an extent of a page map in storage/page-map.ts.
struct Extent {
  uint32_t page, pages, layer, layerPage;
};

class Image {
 public:
  // Pages outside every extent are zero.
  Image(uint64_t pages, std::vector<Extent> extents, std::vector<std::shared_ptr<Layer>> layers);

  uint64_t bytes() const { return pages_ * kPageBytes; }
  std::optional<Miss> read(char* into, size_t bytes, uint64_t offset) const;

 private:
  uint64_t pages_;
  std::vector<Extent> extents_;
  std::vector<std::shared_ptr<Layer>> layers_;
};

class Disk {
 public:
  // Written pages go to a new sparse file, each at its own offset.
  Disk(std::shared_ptr<const Image> base, const std::string& path);
  ~Disk();

  std::optional<Miss> read(char* into, size_t bytes, uint64_t offset);
  // May be repeated after ENOSPC, or after EDQUOT, which spares the last of the host's disk.
  std::optional<Miss> write(const char* from, size_t bytes, uint64_t offset);
  // A VMM cannot stop while a write is unanswered. For this long there is no quota, and what finds no room stays in memory.
  void expectFreeze(std::chrono::milliseconds within);
  // Moves that to the file, or fails with ENOSPC.
  void flush();
  // Refuses all later writes, which turns the file into a layer.
  void seal();
  // The pages that the file holds, or only those that were written since the last mark that was confirmed.
  PageRuns writtenPages(bool sinceMark);
  // A snapshot may be made of the disk as it is now. It is written to meanwhile, and the snapshot may fail.
  void mark();
  void confirmMark();
  uint64_t writtenBytes() const { return writtenPages_ * kPageBytes; }

 private:
  bool isWritten(uint64_t page) const { return written_[page / 64] >> (page % 64) & 1; }
  void markWritten(uint64_t page) {
    writtenPages_ += !isWritten(page);
    written_[page / 64] |= uint64_t{1} << (page % 64);
    for (auto* since : {&sinceMark_, &sinceConfirmed_}) (*since)[page / 64] |= uint64_t{1} << (page % 64);
  }
  std::optional<Miss> readLocked(char* into, size_t bytes, uint64_t offset);
  std::optional<Miss> writeToFile(const char* from, size_t bytes, uint64_t offset);
  std::optional<Miss> writeToMemory(const char* from, size_t bytes, uint64_t offset);
  void flushLocked();
  std::optional<Miss> copyUp(uint64_t page);
  void checkQuota(uint64_t page);

  std::shared_ptr<const Image> base_;
  std::string path_;
  Descriptor file_;
  std::shared_mutex mutex_;
  std::vector<uint64_t> written_, sinceMark_, sinceConfirmed_;
  std::atomic<uint64_t> writtenPages_ = 0;
  uint64_t unflushedBytes_ = 0;
  bool sealed_ = false;
  std::chrono::steady_clock::time_point freezingUntil_;
  // Newer than the file.
  std::map<uint64_t, Page> inMemory_;
};

}  // namespace coppice
