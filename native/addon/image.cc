#include "image.h"

#include <fcntl.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "write_behind.h"

namespace coppice {
namespace {

constexpr uint64_t kWriteBehindBytes = 4 << 20;
constexpr uint64_t kModestBytes = 64 << 20, kMaxReserveBytes = uint64_t{4} << 30, kReserveShare = 10;
// Of all disks together.
constexpr uint64_t kMaxPagesInMemory = (uint64_t{1} << 30) / kPageBytes;

std::atomic<uint64_t> pagesInMemory{0};

uint64_t startOf(const Extent& extent) { return uint64_t{extent.page} * kPageBytes; }
uint64_t endOf(const Extent& extent) { return (uint64_t{extent.page} + extent.pages) * kPageBytes; }

}  // namespace

Image::Image(uint64_t pages, std::vector<Extent> extents, std::vector<std::shared_ptr<Layer>> layers)
    : pages_(pages), extents_(std::move(extents)), layers_(std::move(layers)) {
  uint64_t covered = 0;
  for (const Extent& extent : extents_) {
    if (startOf(extent) < covered || endOf(extent) > bytes() || extent.layer >= layers_.size()) {
      throw std::invalid_argument("an image's extents must be sorted, inside it, and name its layers");
    }
    covered = endOf(extent);
  }
}

std::optional<Miss> Image::read(char* into, size_t bytes, uint64_t offset) const {
  const uint64_t end = offset + bytes;
  auto extent = std::partition_point(extents_.begin(), extents_.end(),
                                     [offset](const Extent& candidate) { return endOf(candidate) <= offset; });
  uint64_t at = offset;
  for (; extent != extents_.end() && startOf(*extent) < end; ++extent) {
    const uint64_t from = std::max(at, startOf(*extent)), to = std::min(end, endOf(*extent));
    memset(into + (at - offset), 0, from - at);
    const uint64_t layerOffset = uint64_t{extent->layerPage} * kPageBytes + (from - startOf(*extent));
    if (auto miss = layers_[extent->layer]->read(into + (from - offset), to - from, layerOffset)) return miss;
    at = to;
  }
  memset(into + (at - offset), 0, end - at);
  return std::nullopt;
}

Disk::Disk(std::shared_ptr<const Image> base, const std::string& path)
    : base_(std::move(base)),
      path_(path),
      file_(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600), "create " + path),
      written_((base_->bytes() / kPageBytes + 63) / 64),
      sinceMark_(written_.size()),
      sinceConfirmed_(written_.size()) {
  if (ftruncate(file_.get(), static_cast<off_t>(base_->bytes())) < 0) throwErrno("size " + path);
}

Disk::~Disk() { pagesInMemory -= inMemory_.size(); }

std::optional<Miss> Disk::read(char* into, size_t bytes, uint64_t offset) {
  std::shared_lock lock(mutex_);
  return readLocked(into, bytes, offset);
}

std::optional<Miss> Disk::readLocked(char* into, size_t bytes, uint64_t offset) {
  const uint64_t end = offset + bytes;
  for (uint64_t at = offset; at < end;) {
    const bool written = isWritten(at / kPageBytes);
    uint64_t to = (at / kPageBytes + 1) * kPageBytes;
    while (to < end && isWritten(to / kPageBytes) == written) to += kPageBytes;
    to = std::min(to, end);
    if (written) {
      readExactly(file_.get(), into + (at - offset), to - at, at);
    } else if (auto miss = base_->read(into + (at - offset), to - at, at)) {
      return miss;
    }
    at = to;
  }
  for (auto kept = inMemory_.lower_bound(offset / kPageBytes); kept != inMemory_.end() && kept->first * kPageBytes < end; ++kept) {
    copyOverlap(into, bytes, offset, kept->second.data(), kPageBytes, kept->first * kPageBytes);
  }
  return std::nullopt;
}

std::optional<Miss> Disk::copyUp(uint64_t page) {
  if (isWritten(page)) return std::nullopt;
  char data[kPageBytes];
  if (auto miss = base_->read(data, kPageBytes, page * kPageBytes)) return miss;
  writeExactly(file_.get(), data, kPageBytes, page * kPageBytes);
  markWritten(page);
  return std::nullopt;
}

// The last of the host's disk is kept for guests that write little, and for captures.
void Disk::checkQuota(uint64_t page) {
  struct statvfs space;
  if (writtenPages_ * kPageBytes < kModestBytes || isWritten(page) || fstatvfs(file_.get(), &space) < 0) return;
  if (space.f_bavail * space.f_frsize < std::min(kMaxReserveBytes, space.f_blocks * space.f_frsize / kReserveShare)) {
    throw std::system_error(EDQUOT, std::generic_category(), "write more while the host's disk is nearly full");
  }
}

std::optional<Miss> Disk::writeToFile(const char* from, size_t bytes, uint64_t offset) {
  const uint64_t end = offset + bytes;
  flushLocked();
  for (uint64_t edge : {offset, end}) {
    if (edge % kPageBytes == 0) continue;
    if (auto miss = copyUp(edge / kPageBytes)) return miss;
  }
  writeExactly(file_.get(), from, bytes, offset);
  for (uint64_t page = offset / kPageBytes; page * kPageBytes < end; page++) markWritten(page);
  return std::nullopt;
}

std::optional<Miss> Disk::writeToMemory(const char* from, size_t bytes, uint64_t offset) {
  if (pagesInMemory >= kMaxPagesInMemory) throw std::system_error(ENOSPC, std::generic_category(), "keep a write in memory");
  for (uint64_t at = offset - offset % kPageBytes; at < offset + bytes; at += kPageBytes) {
    Page page;
    if (at < offset || at + kPageBytes > offset + bytes) {
      if (auto miss = readLocked(page.data(), kPageBytes, at)) return miss;
    }
    copyOverlap(page.data(), kPageBytes, at, from, bytes, offset);
    pagesInMemory += inMemory_.insert_or_assign(at / kPageBytes, page).second;
  }
  return std::nullopt;
}

void Disk::flushLocked() {
  for (auto kept = inMemory_.begin(); kept != inMemory_.end(); kept = inMemory_.erase(kept), pagesInMemory--) {
    writeExactly(file_.get(), kept->second.data(), kPageBytes, kept->first * kPageBytes);
    markWritten(kept->first);
  }
}

void Disk::flush() {
  std::unique_lock lock(mutex_);
  flushLocked();
}

void Disk::expectFreeze(std::chrono::milliseconds within) {
  std::unique_lock lock(mutex_);
  freezingUntil_ = std::chrono::steady_clock::now() + within;
}

std::optional<Miss> Disk::write(const char* from, size_t bytes, uint64_t offset) {
  if (bytes == 0) return std::nullopt;
  std::unique_lock lock(mutex_);
  if (sealed_) throw std::system_error(EROFS, std::generic_category(), "write to a sealed disk");
  const bool isFreezing = std::chrono::steady_clock::now() < freezingUntil_;
  if (!isFreezing) {
    for (uint64_t edge : {offset, offset + bytes - 1}) checkQuota(edge / kPageBytes);
  }
  try {
    if (auto miss = writeToFile(from, bytes, offset)) return miss;
  } catch (const std::system_error& error) {
    if (!isFreezing || !isLackOfRoom(error)) throw;
    return writeToMemory(from, bytes, offset);
  }
  if ((unflushedBytes_ += bytes) >= kWriteBehindBytes) {
    unflushedBytes_ = 0;
    lock.unlock();
    writeBehind(file_.get(), path_);
  }
  return std::nullopt;
}

void Disk::seal() {
  std::unique_lock lock(mutex_);
  flushLocked();
  sealed_ = true;
}

void Disk::mark() {
  std::unique_lock lock(mutex_);
  std::fill(sinceMark_.begin(), sinceMark_.end(), 0);
}

void Disk::confirmMark() {
  std::unique_lock lock(mutex_);
  sinceConfirmed_ = sinceMark_;
}

PageRuns Disk::writtenPages(bool sinceMark) {
  std::shared_lock lock(mutex_);
  const auto& words = sinceMark ? sinceConfirmed_ : written_;
  PageRuns runs;
  for (uint64_t word = 0; word < words.size(); word++) {
    if (words[word] == UINT64_MAX) {
      appendRun(runs, word * 64, 64);
      continue;
    }
    for (uint64_t bits = words[word]; bits != 0; bits &= bits - 1) {
      appendRun(runs, word * 64 + static_cast<uint64_t>(__builtin_ctzll(bits)), 1);
    }
  }
  return runs;
}

}  // namespace coppice
