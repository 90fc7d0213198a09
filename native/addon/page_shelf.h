// Fetched pages that found no room on the host's disk. The newest 64 MiB stay in memory, so that reads go on.
#pragma once

#include <cstdint>

namespace coppice::shelf {

// `owner` tells layers apart, and is never used for a second one.
void put(uint64_t owner, uint64_t firstPage, const char* data, uint64_t pages);
bool has(uint64_t owner, uint64_t page);
// Copies what the page holds of the range that `into` stands for. False if the page is not here.
bool read(uint64_t owner, uint64_t page, char* into, uint64_t bytes, uint64_t offset);

}  // namespace coppice::shelf
