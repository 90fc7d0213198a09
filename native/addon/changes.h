// Copies what a stopped VM has changed into a new layer, after which the VM may run on.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "image.h"

namespace coppice {

// Dirty guest pages that lie in one piece in the VMM.
struct DirtyRun {
  uint64_t address, page, pages;
};

// In place of a page of the new layer. The same as in native/addon.ts.
constexpr uint32_t kZeros = UINT32_MAX, kUnchanged = UINT32_MAX - 1;

// Makes the layer: first the disk's `diskRuns` end to end, then each dirty page that is neither zeros nor what `before`
// has there. Returns sorted triples of (page, page count, page in the layer or one of the above) that cover `dirty`.
std::vector<uint32_t> copyChanges(const std::string& path, pid_t pid, const std::vector<DirtyRun>& dirty, const Image& before,
                                  Disk& disk, const PageRuns& diskRuns);

}  // namespace coppice
