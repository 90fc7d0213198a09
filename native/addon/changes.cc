#include "changes.h"

#include <fcntl.h>

#include <algorithm>
#include <bitset>
#include <cstring>
#include <stdexcept>

namespace coppice {
namespace {

// Two buffers of this size stay in a processor's own cache.
constexpr size_t kBatchPages = 32;

class LayerWriter {
 public:
  explicit LayerWriter(const std::string& path)
      : file_(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), "create " + path) {}

  // Room for the next page, and its number in the layer.
  std::pair<char*, uint32_t> next() {
    if (buffered_ == kBatchPages) flush();
    const size_t index = buffered_++;
    return {buffer_[index].data(), static_cast<uint32_t>(written_ + index)};
  }

  void flush() {
    writeExactly(file_.get(), buffer_[0].data(), buffered_ * kPageBytes, written_ * kPageBytes);
    written_ += std::exchange(buffered_, 0);
  }

 private:
  Descriptor file_;
  std::vector<Page> buffer_{kBatchPages};
  size_t buffered_ = 0, written_ = 0;
};

void appendVerdict(std::vector<uint32_t>& verdicts, uint32_t page, uint32_t where) {
  if (const size_t size = verdicts.size(); size > 0 && verdicts[size - 3] + verdicts[size - 2] == page) {
    const uint32_t last = verdicts[size - 1];
    if (where == (last >= kUnchanged ? last : last + verdicts[size - 2])) return void(verdicts[size - 2]++);
  }
  verdicts.insert(verdicts.end(), {page, 1, where});
}

// Says which of the pages it could read. The rest are only in the store, for which a frozen guest must not wait.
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

std::vector<uint32_t> copyChanges(const std::string& path, pid_t pid, const std::vector<DirtyRun>& dirty, const Image& before,
                                  Disk& disk, const PageRuns& diskRuns) {
  LayerWriter layer(path);
  for (size_t i = 0; i + 1 < diskRuns.size(); i += 2) {
    for (uint64_t page = diskRuns[i]; page < uint64_t{diskRuns[i]} + diskRuns[i + 1]; page++) {
      if (disk.read(layer.next().first, kPageBytes, page * kPageBytes)) throw std::logic_error("copy a page that was never written");
    }
  }

  std::vector<Holder::Span> spans;
  std::vector<uint32_t> pages;
  for (const DirtyRun& run : dirty) {
    spans.push_back({run.address, run.pages * kPageBytes});
    for (uint64_t page = run.page; page < run.page + run.pages; page++) pages.push_back(static_cast<uint32_t>(page));
  }
  const Holder vmm(pid, std::move(spans));
  std::vector<Page> now(kBatchPages), then(kBatchPages);
  std::vector<uint32_t> verdicts;
  for (size_t first = 0; first < pages.size(); first += kBatchPages) {
    const size_t count = std::min(kBatchPages, pages.size() - first);
    if (!vmm.read(now[0].data(), count * kPageBytes, first * kPageBytes)) {
      throw std::system_error(ESRCH, std::generic_category(), "read the memory of the VMM");
    }
    const auto known = readBefore(before, &pages[first], count, then.data());
    for (size_t index = 0; index < count; index++) {
      uint32_t where = kUnchanged;
      if (isZeroPage(now[index].data())) {
        where = kZeros;
      } else if (!known[index] || now[index] != then[index]) {
        char* room;
        std::tie(room, where) = layer.next();
        memcpy(room, now[index].data(), kPageBytes);
      }
      appendVerdict(verdicts, pages[first + index], where);
    }
  }
  layer.flush();
  return verdicts;
}

}  // namespace coppice
