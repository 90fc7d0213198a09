#include "layer.h"

#include <fcntl.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <unordered_map>

#include "page_shelf.h"
#include "write_behind.h"

namespace coppice {
namespace {

constexpr size_t kOffloadStepBytes = 2 << 20;
// While VMs are reading, as new ones do, an offload works about a fifth of the time.
constexpr std::chrono::milliseconds kBusyFor{200}, kMaxRest{25};
constexpr int kRestPerWork = 4;
// A long offload leaves their first moments to them altogether.
constexpr uint64_t kLongOffloadBytes = 128 << 20;
constexpr std::chrono::milliseconds kQuietFor{400}, kMaxHeadStart{2000};

std::atomic<uint64_t> readClock{1}, layersOpened{0};

uint64_t pagesIn(int fd) {
  off_t size = lseek(fd, 0, SEEK_END);
  if (size < 0) throwErrno("measure a layer");
  return static_cast<uint64_t>(size) / kPageBytes;
}

void awaitQuiet() {
  for (auto waited = kQuietFor; waited <= kMaxHeadStart; waited += kQuietFor) {
    const uint64_t readsBefore = readClock.load(std::memory_order_relaxed);
    std::this_thread::sleep_for(kQuietFor);
    if (readClock.load(std::memory_order_relaxed) == readsBefore) return;
  }
}

[[noreturn]] void throwHolderLost() {
  throw std::system_error(ESRCH, std::generic_category(), "read the process that held the snapshot's memory");
}

}  // namespace

Layer::Layer(const std::string& path)
    : path_(path),
      serial_(layersOpened++),
      file_(::open(path.c_str(), O_RDWR | O_CLOEXEC), "open " + path),
      pages_(pagesIn(file_.get())),
      lastUse_((pages_ + kBlockPages - 1) / kBlockPages) {}

std::shared_ptr<Layer> Layer::open(const std::string& path) {
  static std::mutex mutex;
  static std::unordered_map<std::string, std::weak_ptr<Layer>> known;
  static size_t sweepAt = 1024;
  std::lock_guard lock(mutex);
  if (auto layer = known[path].lock()) return layer;
  if (known.size() >= sweepAt) {
    std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
    sweepAt = 2 * known.size() + 1024;
  }
  auto layer = std::make_shared<Layer>(path);
  known[path] = layer;
  return layer;
}

void Layer::reserveFile(const std::string& path, uint64_t bytes) {
  Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), "create " + path);
  try {
    reserve(file.get(), bytes);
  } catch (const std::system_error&) {
    // What it did get may be the last of the disk.
    unlink(path.c_str());
    throw;
  }
}

std::shared_ptr<Layer> Layer::hold(const std::string& path, std::shared_ptr<Holder> holder) {
  if (truncate(path.c_str(), static_cast<off_t>(holder->bytes())) < 0) throwErrno("size " + path);
  auto layer = open(path);
  std::unique_lock lock(layer->mutex_);
  layer->holder_ = std::move(holder);
  return layer;
}

std::shared_ptr<Holder> Layer::holder() {
  std::shared_lock lock(mutex_);
  return holder_;
}

void Layer::touch(uint64_t firstPage, uint64_t lastPage) {
  uint64_t now = readClock.fetch_add(1, std::memory_order_relaxed);
  for (uint64_t block = firstPage / kBlockPages; block <= lastPage / kBlockPages; block++) {
    lastUse_[block].store(now, std::memory_order_relaxed);
  }
}

std::optional<Miss> Layer::read(char* into, size_t bytes, uint64_t offset) {
  if (bytes == 0) return std::nullopt;
  const uint64_t firstPage = offset / kPageBytes, lastPage = (offset + bytes - 1) / kPageBytes;
  if (lastPage >= pages_) throw std::system_error(EIO, std::generic_category(), "read past the end of " + path_);
  touch(firstPage, lastPage);
  if (auto held = holder()) {
    if (held->read(into, bytes, offset)) return std::nullopt;
    // An offload that ended meanwhile has killed the holder, and the file is then whole.
    if (holder()) throwHolderLost();
  }
  std::shared_lock lock(mutex_);
  readExactly(file_.get(), into, bytes, offset);
  for (uint64_t page = firstPage; !absent_.empty() && page <= lastPage; page++) {
    if (absent_[page] && !shelf::read(serial_, page, into, bytes, offset)) return Miss{shared_from_this(), page};
  }
  return std::nullopt;
}

void Layer::offload() {
  auto held = holder();
  if (!held) return;
  if (held->bytes() >= kLongOffloadBytes) awaitQuiet();
  std::vector<char> buffer(kOffloadStepBytes);
  auto lastBusyAt = std::chrono::steady_clock::now();
  for (uint64_t offset = 0; offset < held->bytes(); offset += kOffloadStepBytes) {
    const auto startedAt = std::chrono::steady_clock::now();
    const uint64_t readsBefore = readClock.load(std::memory_order_relaxed);
    size_t bytes = std::min<uint64_t>(kOffloadStepBytes, held->bytes() - offset);
    if (!held->read(buffer.data(), bytes, offset)) throwHolderLost();
    writeExactly(file_.get(), buffer.data(), bytes, offset);
    writeBehind(file_.get(), path_);
    // Goes no faster than the disk.
    if (offset >= 2 * kOffloadStepBytes) {
      auto earlier = static_cast<off_t>(offset - 2 * kOffloadStepBytes);
      if (sync_file_range(file_.get(), earlier, kOffloadStepBytes, SYNC_FILE_RANGE_WAIT_BEFORE) < 0) {
        throwErrno("write");
      }
    }
    // A nice value counts only within a session where the kernel groups by session, so this also yields by itself.
    if (readClock.load(std::memory_order_relaxed) != readsBefore) lastBusyAt = startedAt;
    if (startedAt - lastBusyAt < kBusyFor) {
      const auto spent = std::chrono::steady_clock::now() - startedAt;
      std::this_thread::sleep_for(std::min<std::chrono::steady_clock::duration>(kRestPerWork * spent, kMaxRest));
    }
  }
  if (fdatasync(file_.get()) < 0) throwErrno("sync " + path_);
  {
    std::unique_lock lock(mutex_);
    holder_.reset();
  }
  held->kill();
}

void Layer::abandon() {
  if (auto held = holder()) held->kill();
}

bool Layer::has(uint64_t page) {
  std::shared_lock lock(mutex_);
  return absent_.empty() || !absent_[page] || shelf::has(serial_, page);
}

void Layer::fill(uint64_t firstPage, const char* data, size_t bytes) {
  const uint64_t pages = bytes / kPageBytes;
  if (pages == 0 || bytes % kPageBytes != 0 || firstPage + pages > pages_) throw std::out_of_range("fill outside the layer");
  std::unique_lock lock(mutex_);
  try {
    writeExactly(file_.get(), data, bytes, firstPage * kPageBytes);
  } catch (const std::system_error& error) {
    if (!isLackOfRoom(error)) throw;
    return shelf::put(serial_, firstPage, data, pages);
  }
  if (!absent_.empty()) std::fill_n(absent_.begin() + static_cast<ptrdiff_t>(firstPage), pages, false);
  touch(firstPage, firstPage + pages - 1);
}

void Layer::evict(uint64_t firstPage, uint64_t pages) {
  if (firstPage >= pages_) return;
  pages = std::min(pages, pages_ - firstPage);
  std::unique_lock lock(mutex_);
  absent_.resize(pages_, false);
  std::fill_n(absent_.begin() + static_cast<ptrdiff_t>(firstPage), pages, true);
  if (fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(firstPage * kPageBytes),
                static_cast<off_t>(pages * kPageBytes)) < 0) {
    throwErrno("free part of " + path_);
  }
}

std::vector<double> Layer::lastUses() {
  std::vector<double> uses;
  for (const auto& use : lastUse_) uses.push_back(static_cast<double>(use.load(std::memory_order_relaxed)));
  return uses;
}

}  // namespace coppice
