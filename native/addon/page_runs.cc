#include "page_runs.h"

#include <fcntl.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "parallel.h"
#include "system.h"

namespace coppice {
namespace {

// The PAGEMAP_SCAN ioctl of Linux 6.7, which Debian 12's headers predate.
struct ScanRegion {
  uint64_t start, end, categories;
};
struct ScanArguments {
  uint64_t size, flags, start, end, walkEnd, regions, regionCapacity, maxPages;
  uint64_t invertedCategories, requiredCategories, anyOfCategories, returnedCategories;
};
constexpr unsigned long kScanIoctl = _IOWR('f', 16, ScanArguments);
constexpr uint64_t kScanFile = 1 << 2, kScanPresent = 1 << 3, kScanSwapped = 1 << 4;

constexpr uint64_t kEntryFile = 1ULL << 61, kEntrySwapped = 1ULL << 62, kEntryPresent = 1ULL << 63;

constexpr uint64_t kScanPiecePages = (256 << 20) / kPageBytes;

enum class Kinds { Anonymous, All };

std::optional<PageRuns> scanByIoctl(int pagemap, uint64_t address, uint64_t pages, Kinds kinds) {
  // Below the kernel's own batch of 512: past it, some kernels report where the walk ended wrongly.
  std::vector<ScanRegion> regions(500);
  PageRuns runs;
  const uint64_t end = address + pages * kPageBytes;
  for (uint64_t next = address; next < end;) {
    ScanArguments arguments{};
    arguments.size = sizeof arguments;
    arguments.start = next;
    arguments.end = end;
    arguments.regions = reinterpret_cast<uint64_t>(regions.data());
    arguments.regionCapacity = regions.size();
    if (kinds == Kinds::Anonymous) arguments.invertedCategories = arguments.requiredCategories = kScanFile;
    arguments.anyOfCategories = kScanPresent | kScanSwapped;
    int found = ioctl(pagemap, kScanIoctl, &arguments);
    if (found < 0 || arguments.walkEnd <= next) return std::nullopt;
    for (size_t i = 0; i < static_cast<size_t>(found); i++) {
      const ScanRegion& region = regions[i];
      appendRun(runs, (region.start - address) / kPageBytes, (region.end - region.start) / kPageBytes);
    }
    next = arguments.walkEnd;
  }
  return runs;
}

PageRuns scanByReading(int pagemap, uint64_t address, uint64_t pages, Kinds kinds) {
  std::vector<uint64_t> entries(std::min<uint64_t>(pages, 32768));
  PageRuns runs;
  for (uint64_t first = 0; first < pages; first += entries.size()) {
    size_t count = std::min<uint64_t>(entries.size(), pages - first);
    readExactly(pagemap, reinterpret_cast<char*>(entries.data()), count * sizeof(uint64_t),
                (address / kPageBytes + first) * sizeof(uint64_t));
    for (size_t i = 0; i < count; i++) {
      bool mapped = entries[i] & (kEntryPresent | kEntrySwapped);
      if (mapped && (kinds == Kinds::All || !(entries[i] & kEntryFile))) appendRun(runs, first + i, 1);
    }
  }
  return runs;
}

PageRuns scan(pid_t pid, uint64_t address, uint64_t pages, Kinds kinds, bool allowScanIoctl) {
  std::string path = "/proc/" + std::to_string(pid) + "/pagemap";
  Descriptor pagemap(open(path.c_str(), O_RDONLY | O_CLOEXEC), "open " + path);
  std::vector<PageRuns> pieces((pages + kScanPiecePages - 1) / kScanPiecePages);
  inParallel(pages, kScanPiecePages, [&](uint64_t first, uint64_t count) {
    const uint64_t start = address + first * kPageBytes;
    auto found = allowScanIoctl ? scanByIoctl(pagemap.get(), start, count, kinds) : std::nullopt;
    pieces[first / kScanPiecePages] = found ? *std::move(found) : scanByReading(pagemap.get(), start, count, kinds);
  });
  PageRuns runs;
  for (size_t index = 0; index < pieces.size(); index++) {
    for (size_t i = 0; i < pieces[index].size(); i += 2) appendRun(runs, index * kScanPiecePages + pieces[index][i], pieces[index][i + 1]);
  }
  return runs;
}

void punch(int fd, uint64_t firstPage, uint64_t endPage) {
  if (endPage <= firstPage) return;
  // Only saves space, so a file system that cannot punch holes is no error.
  fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(firstPage * kPageBytes),
            static_cast<off_t>((endPage - firstPage) * kPageBytes));
}

}  // namespace

void appendRun(PageRuns& runs, uint64_t firstPage, uint64_t pages) {
  if (!runs.empty() && uint64_t{runs[runs.size() - 2]} + runs.back() == firstPage) {
    runs.back() += static_cast<uint32_t>(pages);
    return;
  }
  runs.push_back(static_cast<uint32_t>(firstPage));
  runs.push_back(static_cast<uint32_t>(pages));
}

PageRuns findAnonymousPages(pid_t pid, uint64_t address, uint64_t pages, bool allowScanIoctl) {
  return scan(pid, address, pages, Kinds::Anonymous, allowScanIoctl);
}

PageRuns findMappedPages(pid_t pid, uint64_t address, uint64_t pages) { return scan(pid, address, pages, Kinds::All, true); }

void prefetch(const std::string& path, const PageRuns& runs) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC), "open " + path);
  for (size_t i = 0; i + 1 < runs.size(); i += 2) {
    // Only advice: a read could wait for this very process to fetch the page, and keep it from exiting.
    posix_fadvise(file.get(), static_cast<off_t>(uint64_t{runs[i]} * kPageBytes),
                  static_cast<off_t>(uint64_t{runs[i + 1]} * kPageBytes), POSIX_FADV_WILLNEED);
  }
}

PageRuns findData(const std::string& path) {
  Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC), "open " + path);
  PageRuns runs;
  for (uint64_t page = 0;;) {
    const off_t data = lseek(file.get(), static_cast<off_t>(page * kPageBytes), SEEK_DATA);
    if (data < 0 && errno == ENXIO) return runs;
    const off_t hole = data < 0 ? data : lseek(file.get(), data, SEEK_HOLE);
    if (hole < 0) throwErrno("seek in " + path);
    const uint64_t first = static_cast<uint64_t>(data) / kPageBytes;
    page = (static_cast<uint64_t>(hole) + kPageBytes - 1) / kPageBytes;
    appendRun(runs, first, page - first);
  }
}

PageRuns sparsify(const std::string& path) {
  Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC), "open " + path);
  off_t size = lseek(file.get(), 0, SEEK_END);
  if (size < 0) throwErrno("seek in " + path);
  const uint64_t endPage = static_cast<uint64_t>(size) / kPageBytes;
  std::vector<char> buffer(256 * kPageBytes);
  PageRuns runs;
  for (uint64_t page = 0; page < endPage;) {
    off_t data = lseek(file.get(), static_cast<off_t>(page * kPageBytes), SEEK_DATA);
    if (data < 0 && errno == ENXIO) break;
    if (data < 0) throwErrno("seek in " + path);
    page = static_cast<uint64_t>(data) / kPageBytes;
    size_t count = std::min<uint64_t>(buffer.size() / kPageBytes, endPage - page);
    readExactly(file.get(), buffer.data(), count * kPageBytes, page * kPageBytes);
    for (size_t i = 0; i < count; i++, page++) {
      if (!isZeroPage(&buffer[i * kPageBytes])) appendRun(runs, page, 1);
    }
  }
  keepOnly(path, runs);
  return runs;
}

void keepOnly(const std::string& path, const PageRuns& runs) {
  Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC), "open " + path);
  uint64_t gapStart = 0;
  for (size_t i = 0; i + 1 < runs.size(); i += 2) {
    punch(file.get(), gapStart, runs[i]);
    gapStart = uint64_t{runs[i]} + runs[i + 1];
  }
  punch(file.get(), gapStart, static_cast<uint64_t>(std::max<off_t>(0, lseek(file.get(), 0, SEEK_END))) / kPageBytes);
}

}  // namespace coppice
