#include "page_shelf.h"

#include <deque>
#include <map>
#include <mutex>

#include "system.h"

namespace coppice::shelf {
namespace {

constexpr size_t kMaxPages = (64 << 20) / kPageBytes;

using Key = std::pair<uint64_t, uint64_t>;

// Never destroyed, because the serving threads outlive static destructors.
struct State {
  std::mutex mutex;
  std::map<Key, Page> pages;
  std::deque<Key> oldestFirst;
}& state = *new State;

}  // namespace

void put(uint64_t owner, uint64_t firstPage, const char* data, uint64_t pages) {
  std::lock_guard lock(state.mutex);
  for (uint64_t index = 0; index < pages; index++) {
    auto [entry, isNew] = state.pages.try_emplace({owner, firstPage + index});
    memcpy(entry->second.data(), data + index * kPageBytes, kPageBytes);
    if (isNew) state.oldestFirst.push_back(entry->first);
  }
  for (; state.oldestFirst.size() > kMaxPages; state.oldestFirst.pop_front()) state.pages.erase(state.oldestFirst.front());
}

bool has(uint64_t owner, uint64_t page) {
  std::lock_guard lock(state.mutex);
  return state.pages.contains({owner, page});
}

bool read(uint64_t owner, uint64_t page, char* into, uint64_t bytes, uint64_t offset) {
  std::lock_guard lock(state.mutex);
  auto found = state.pages.find({owner, page});
  if (found == state.pages.end()) return false;
  copyOverlap(into, bytes, offset, found->second.data(), kPageBytes, page * kPageBytes);
  return true;
}

}  // namespace coppice::shelf
