#include <algorithm>
#include <stdexcept>

#include "mount_state.h"

namespace coppice::mount {
namespace {

constexpr size_t kMaxNotedReads = 1024;

// Needs the state's lock.
File& memoryWithoutGuesses(const std::string& name) {
  auto found = state.named.find(name);
  if (found == state.named.end() || found->second->disk) throw std::invalid_argument("no memory file named " + name);
  found->second->mustServe.resize(found->second->image->bytes() / kPageBytes);
  return *found->second;
}

}  // namespace

// Around each fault the kernel reads pages that nobody has asked for, which are not worth a request to the store. When such
// a read fails, the kernel asks again for what it needs and no more. So no page is refused twice.
bool refuseAsGuess(File& file, const Request& request) {
  if (file.mustServe.empty() || request.bytes <= kPageBytes) return false;
  const auto first = file.mustServe.begin() + static_cast<ptrdiff_t>(request.offset / kPageBytes);
  const auto end = first + static_cast<ptrdiff_t>(request.bytes / kPageBytes);
  if (std::find(first, end, false) == end) return false;
  std::fill(first, end, true);
  return true;
}

void noteRead(File& file, uint64_t offset, uint64_t bytes) {
  if (!file.disk || bytes == 0 || file.reads.fetch_add(1, std::memory_order_relaxed) >= kMaxNotedReads) return;
  const uint64_t first = offset / kPageBytes, last = (offset + bytes - 1) / kPageBytes;
  std::lock_guard lock(state.mutex);
  file.firstReads.insert(file.firstReads.end(), {static_cast<uint32_t>(first), static_cast<uint32_t>(last - first + 1)});
}

bool refuseWhileObserved(File& file, const Request& request) {
  if (file.disk) return false;
  std::lock_guard lock(state.mutex);
  return !file.observed.expired() && refuseAsGuess(file, request);
}

std::vector<uint32_t> firstReads(const std::string& name) {
  const auto file = diskNamed(name);
  std::lock_guard lock(state.mutex);
  return file->firstReads;
}

void observe(const std::string& name, const std::string& diskName) {
  const auto disk = diskNamed(diskName);
  std::lock_guard lock(state.mutex);
  memoryWithoutGuesses(name).observed = disk;
}

void expectReads(const std::string& name, const PageRuns& runs) {
  std::lock_guard lock(state.mutex);
  File& file = memoryWithoutGuesses(name);
  for (size_t i = 0; i + 1 < runs.size(); i += 2) {
    if (uint64_t{runs[i]} + runs[i + 1] > file.mustServe.size()) throw std::out_of_range("expect reads outside " + name);
    std::fill_n(file.mustServe.begin() + runs[i], runs[i + 1], true);
  }
}

}  // namespace coppice::mount
