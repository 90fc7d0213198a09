#include "namespaces.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/syscall.h>

#include <stdexcept>

#include "system.h"

namespace coppice {
namespace {

// From <linux/mount.h>, which clashes with the <sys/mount.h> of some C libraries.
constexpr unsigned kOpenTreeClone = 1, kMoveFromDescriptor = 4;
// SO_ORIGINAL_DST, from <linux/netfilter_ipv4.h>, which clashes likewise.
constexpr int kOriginalDestination = 80;

void turnOn(const std::string& setting) {
  Descriptor file(open(setting.c_str(), O_WRONLY | O_CLOEXEC), "open " + setting);
  if (write(file.get(), "1", 1) < 0) throwErrno("write " + setting);
}

Descriptor bound(int type, const sockaddr_in& address) {
  Descriptor result(socket(AF_INET, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a socket");
  const int on = 1;
  if (setsockopt(result.get(), IPPROTO_IP, IP_FREEBIND, &on, sizeof on) < 0 ||
      setsockopt(result.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) < 0 ||
      bind(result.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) < 0) {
    throwErrno("bind a socket");
  }
  return result;
}

sockaddr_in addressOf(const std::string& address, uint16_t port) {
  sockaddr_in where{};
  where.sin_family = AF_INET;
  where.sin_port = htons(port);
  if (inet_pton(AF_INET, address.c_str(), &where.sin_addr) != 1) throw std::invalid_argument("not an address: " + address);
  return where;
}

}  // namespace

int createNetwork() {
  if (unshare(CLONE_NEWNET) < 0) throwErrno("make a network namespace");
  turnOn("/proc/sys/net/ipv4/ip_forward");
  if (access("/proc/sys/net/ipv6", F_OK) == 0) turnOn("/proc/sys/net/ipv6/conf/all/disable_ipv6");
  return Descriptor(open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC), "open a network namespace").release();
}

std::vector<int32_t> bindInNetwork(int network, const std::string& address, uint16_t port) {
  const sockaddr_in where = addressOf(address, port);
  if (setns(network, CLONE_NEWNET) < 0) throwErrno("join a network namespace");
  Descriptor udp = bound(SOCK_DGRAM, where), tcp = bound(SOCK_STREAM, where);
  return {udp.release(), tcp.release()};
}

std::vector<int32_t> connectInNetwork(int network, const std::string& address, uint16_t port) {
  const sockaddr_in where = addressOf(address, port);
  if (setns(network, CLONE_NEWNET) < 0) throwErrno("join a network namespace");
  Descriptor result(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a socket");
  if (connect(result.get(), reinterpret_cast<const sockaddr*>(&where), sizeof where) < 0 && errno != EINPROGRESS) {
    throwErrno("connect to " + address);
  }
  return {result.release()};
}

std::pair<std::string, uint16_t> originalDestination(int socket) {
  sockaddr_in where{};
  socklen_t size = sizeof where;
  if (getsockopt(socket, SOL_IP, kOriginalDestination, &where, &size) < 0) throwErrno("find a connection's destination");
  char address[INET_ADDRSTRLEN];
  return {inet_ntop(AF_INET, &where.sin_addr, address, sizeof address), ntohs(where.sin_port)};
}

void mountIn(int mounts, const std::vector<FileMount>& files) {
  std::vector<Descriptor> copies;
  for (const FileMount& file : files) {
    copies.emplace_back(syscall(SYS_open_tree, AT_FDCWD, file.source.c_str(), kOpenTreeClone | O_CLOEXEC), "find " + file.source);
  }
  // Threads share their root, and Linux lets none of them change its mounts while they do.
  if (unshare(CLONE_FS) < 0 || setns(mounts, CLONE_NEWNS) < 0) throwErrno("join a mount namespace");
  for (size_t i = 0; i < files.size(); i++) {
    const char* target = files[i].target.c_str();
    const unsigned long limits = MS_NOSUID | MS_NODEV | (files[i].isWritable ? MS_NOEXEC : MS_RDONLY);
    if (syscall(SYS_move_mount, copies[i].get(), "", AT_FDCWD, target, kMoveFromDescriptor) < 0 ||
        mount(nullptr, target, nullptr, MS_PRIVATE, nullptr) < 0 ||
        mount(nullptr, target, nullptr, MS_REMOUNT | MS_BIND | limits, nullptr) < 0) {
      throwErrno("mount " + files[i].source);
    }
  }
}

}  // namespace coppice
