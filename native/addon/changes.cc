#include "changes.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <bitset>
#include <cstring>
#include <stdexcept>

#include "parallel.h"
#include "write_behind.h"

namespace coppice {
namespace {

constexpr uint64_t kKeptBufferBytes = 64 << 20;
constexpr uint64_t kPagesPerTask = 512;
constexpr uint64_t kPagesPerWrite = (4 << 20) / kPageBytes;
// Stays in a processor's own cache.
constexpr size_t kBatchPages = 32;

std::atomic<char*> keptBuffer{nullptr};

uint64_t pagesIn(const PageRuns& runs) {
  uint64_t pages = 0;
  for (size_t i = 1; i < runs.size(); i += 2) pages += runs[i];
  return pages;
}

std::vector<uint32_t> listPages(const std::vector<DirtyRun>& dirty) {
  std::vector<uint32_t> pages;
  for (const DirtyRun& run : dirty) {
    for (uint64_t page = run.page; page < run.page + run.pages; page++) pages.push_back(static_cast<uint32_t>(page));
  }
  return pages;
}

void appendVerdict(std::vector<uint32_t>& verdicts, uint32_t page, uint32_t where) {
  if (const size_t size = verdicts.size(); size > 0 && verdicts[size - 3] + verdicts[size - 2] == page) {
    const uint32_t last = verdicts[size - 1];
    if (where == (last >= kUnchanged ? last : last + verdicts[size - 2])) return void(verdicts[size - 2]++);
  }
  verdicts.insert(verdicts.end(), {page, 1, where});
}

// Says which of the pages it could read. The rest are only in the store, for which a capture must not wait.
std::bitset<kBatchPages> readBefore(const Image& before, const uint32_t* pages, size_t count, Page* into) {
  std::bitset<kBatchPages> known;
  for (size_t first = 0, end = 1; first < count; first = end++) {
    while (end < count && pages[end] == pages[end - 1] + 1) end++;
    if (before.read(into[first].data(), (end - first) * kPageBytes, uint64_t{pages[first]} * kPageBytes)) continue;
    for (size_t index = first; index < end; index++) known.set(index);
  }
  return known;
}

}  // namespace

PageBuffer::PageBuffer(uint64_t pages)
    : bytes_(std::max(pages * kPageBytes, kKeptBufferBytes)), data_(bytes_ == kKeptBufferBytes ? keptBuffer.exchange(nullptr) : nullptr) {
  if (data_) return;
  void* mapped = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throwErrno("find memory for a copy of the dirty pages");
  madvise(mapped, bytes_, MADV_HUGEPAGE);
  data_ = static_cast<char*>(mapped);
}

PageBuffer::~PageBuffer() {
  char* none = nullptr;
  if (bytes_ != kKeptBufferBytes || !keptBuffer.compare_exchange_strong(none, data_)) munmap(data_, bytes_);
}

PageCopy::PageCopy(pid_t pid, const std::vector<DirtyRun>& dirty, Disk& disk, const PageRuns& diskRuns)
    : diskPages_(pagesIn(diskRuns)), pages_(listPages(dirty)), buffer_(diskPages_ + pages_.size()) {
  for (uint64_t i = 0, done = 0; i + 1 < diskRuns.size(); done += diskRuns[i + 1], i += 2) {
    if (disk.read(buffer_.page(done), uint64_t{diskRuns[i + 1]} * kPageBytes, uint64_t{diskRuns[i]} * kPageBytes)) {
      throw std::logic_error("copy a page of a disk that was never written");
    }
  }
  std::vector<Holder::Span> spans;
  for (const DirtyRun& run : dirty) spans.push_back({run.address, run.pages * kPageBytes});
  const Holder vmm(pid, std::move(spans));
  inParallel(pages_.size(), kPagesPerTask, [&](uint64_t first, uint64_t count) {
    if (!vmm.read(buffer_.page(diskPages_ + first), count * kPageBytes, first * kPageBytes)) {
      throw std::system_error(ESRCH, std::generic_category(), "read the memory of the VMM");
    }
  });
}

std::vector<uint32_t> PageCopy::writeChanges(const std::string& path, const Image& before) const {
  std::vector<Page> then(kBatchPages);
  std::vector<uint32_t> verdicts;
  // Changed pages move up over the others, so that the buffer's start is the layer.
  uint64_t layerPages = diskPages_;
  for (size_t first = 0; first < pages_.size(); first += kBatchPages) {
    const size_t count = std::min(kBatchPages, pages_.size() - first);
    const auto known = readBefore(before, &pages_[first], count, then.data());
    for (size_t index = 0; index < count; index++) {
      const char* now = buffer_.page(diskPages_ + first + index);
      uint32_t where = kUnchanged;
      if (isZeroPage(now)) {
        where = kZeros;
      } else if (!known[index] || memcmp(now, then[index].data(), kPageBytes) != 0) {
        where = static_cast<uint32_t>(layerPages++);
        memmove(buffer_.page(where), now, kPageBytes);
      }
      appendVerdict(verdicts, pages_[first + index], where);
    }
  }
  Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), "create " + path);
  reserve(file.get(), layerPages * kPageBytes);
  for (uint64_t page = 0; page < layerPages; page += kPagesPerWrite) {
    if (page > 0) writeBehind(file.get(), path);
    writeExactly(file.get(), buffer_.page(page), std::min(kPagesPerWrite, layerPages - page) * kPageBytes, page * kPageBytes);
  }
  return verdicts;
}

}  // namespace coppice
