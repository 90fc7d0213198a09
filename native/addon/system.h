// Small helpers around system calls, shared by the addon's parts.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <system_error>
#include <utility>

namespace coppice {

constexpr size_t kPageBytes = 4096;
using Page = std::array<char, kPageBytes>;

[[noreturn]] inline void throwErrno(const std::string& action) {
  throw std::system_error(errno, std::generic_category(), action);
}

inline bool isLackOfRoom(const std::system_error& error) {
  return error.code().value() == ENOSPC || error.code().value() == EDQUOT;
}

inline bool isZeroPage(const char* page) { return page[0] == 0 && memcmp(page, page + 1, kPageBytes - 1) == 0; }

// Each buffer stands for a range of one file. Copies the part that both cover.
inline void copyOverlap(char* into, uint64_t intoBytes, uint64_t intoOffset, const char* from, uint64_t fromBytes,
                        uint64_t fromOffset) {
  const uint64_t start = std::max(intoOffset, fromOffset), end = std::min(intoOffset + intoBytes, fromOffset + fromBytes);
  if (start < end) memcpy(into + (start - intoOffset), from + (start - fromOffset), end - start);
}

class Descriptor {
 public:
  Descriptor() = default;
  // Takes the result of a call that opens something, and throws if that call failed.
  Descriptor(long result, const std::string& action) : fd_(static_cast<int>(result)) {
    if (fd_ < 0) throwErrno(action);
  }
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) close(fd_);
  }
  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

inline void reserve(int fd, uint64_t bytes) {
  if (int error = bytes > 0 ? posix_fallocate(fd, 0, static_cast<off_t>(bytes)) : 0) {
    throw std::system_error(error, std::generic_category(), "reserve disk space for the snapshot's memory");
  }
}

inline void readExactly(int fd, char* into, size_t bytes, uint64_t offset) {
  while (bytes > 0) {
    ssize_t got = pread(fd, into, bytes, static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got == 0) errno = EIO;
    if (got <= 0) throwErrno("read");
    into += got;
    offset += static_cast<size_t>(got);
    bytes -= static_cast<size_t>(got);
  }
}

inline void writeExactly(int fd, const char* from, size_t bytes, uint64_t offset) {
  while (bytes > 0) {
    ssize_t put = pwrite(fd, from, bytes, static_cast<off_t>(offset));
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) throwErrno("write");
    from += put;
    offset += static_cast<size_t>(put);
    bytes -= static_cast<size_t>(put);
  }
}

}  // namespace coppice
