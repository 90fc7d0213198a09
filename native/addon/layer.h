// A layer is an immutable file of pages. It may also be held (its pages are still in a stopped
// process) or partial (some pages are only in the object store).
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

#include "holder.h"
#include "system.h"

namespace coppice {

// The unit in which a layer's use is tracked, and in which it is evicted.
constexpr size_t kBlockPages = 64;

class Layer;

// A page that has to be fetched before a request can go on.
struct Miss {
  std::shared_ptr<Layer> layer;
  uint64_t page;
};

class Layer : public std::enable_shared_from_this<Layer> {
 public:
  // Every user of one path shares one Layer, and its file closes with the last of them.
  static std::shared_ptr<Layer> open(const std::string& path);
  // Makes the file, and reserves the disk space that `offload` needs.
  static void reserveFile(const std::string& path, uint64_t bytes);
  // Of such a file, which gets the holder's size.
  static std::shared_ptr<Layer> hold(const std::string& path, std::shared_ptr<Holder> holder);

  explicit Layer(const std::string& path);
  const std::string& path() const { return path_; }

  std::optional<Miss> read(char* into, size_t bytes, uint64_t offset);

  // Copies the holder's pages into the file, then kills the holder. May be repeated after a failure.
  void offload();
  // Kills the holder without offloading it, for a layer that nothing needs any more.
  void abandon();

  bool has(uint64_t page);
  // With no room on the disk, the pages are kept in memory for a while.
  void fill(uint64_t firstPage, const char* data, size_t bytes);
  void evict(uint64_t firstPage, uint64_t pages);
  // For each block, the value of the process-wide read clock when it was last used.
  std::vector<double> lastUses();

 private:
  std::shared_ptr<Holder> holder();
  void touch(uint64_t firstPage, uint64_t lastPage);

  std::string path_;
  uint64_t serial_;
  Descriptor file_;
  uint64_t pages_;
  std::vector<std::atomic<uint64_t>> lastUse_;
  std::shared_mutex mutex_;
  std::shared_ptr<Holder> holder_;
  // Empty until the first eviction.
  std::vector<bool> absent_;
};

}  // namespace coppice
