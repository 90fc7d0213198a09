// Finds runs of pages: the dirty or mapped ones of a process, or the non-zero ones of a file.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

namespace coppice {

// Sorted pairs of (first page, page count), laid flat as JavaScript receives them.
using PageRuns = std::vector<uint32_t>;

void appendRun(PageRuns& runs, uint64_t firstPage, uint64_t pages);

// The pages of a range that are the process's own copies, counted from `address`. Reads no data.
PageRuns findAnonymousPages(pid_t pid, uint64_t address, uint64_t pages, bool allowScanIoctl);

// The same, with the pages of files that it has mapped in.
PageRuns findMappedPages(pid_t pid, uint64_t address, uint64_t pages);

// Asks for these pages of a file to be cached, and waits for none.
void prefetch(const std::string& path, const PageRuns& runs);

// The pages of a file that are not holes. It reads none of them.
PageRuns findData(const std::string& path);

// The pages of a file that hold data. Runs of zeros are punched out of the file on the way.
PageRuns sparsify(const std::string& path);

// Punches out all other pages.
void keepOnly(const std::string& path, const PageRuns& runs);

}  // namespace coppice
