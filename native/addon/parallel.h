// Spreads work that a stopped guest waits for over a few processors, since its own are idle meanwhile.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <future>
#include <thread>
#include <vector>

namespace coppice {

// Calls `work(first, count)` for each piece of `total`, in any order. Throws what one of those calls threw.
template <typename Work>
void inParallel(uint64_t total, uint64_t piece, Work work) {
  static const uint64_t maxThreads = std::clamp(std::thread::hardware_concurrency(), 1U, 4U);
  std::atomic<uint64_t> next{0};
  auto takePieces = [&] {
    for (uint64_t first; (first = next.fetch_add(piece)) < total;) work(first, std::min(piece, total - first));
  };
  // A thread is worth starting for two pieces. The destructor of each future waits for it.
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(maxThreads, total / piece / 2)) helpers.push_back(std::async(std::launch::async, takePieces));
  takePieces();
  for (auto& helper : helpers) helper.get();
}

}  // namespace coppice
