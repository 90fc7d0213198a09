// Namespaces that are held by descriptors alone, and so go when their last user does.
// Each function leaves the calling thread inside the namespace: give each a thread of its own.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace coppice {

// Returns a descriptor of a new network namespace that forwards IPv4 and has no IPv6.
int createNetwork();

// Returns a UDP and a TCP socket in that namespace, both bound to the port.
std::vector<int32_t> bindInNetwork(int network, const std::string& address, uint16_t port);

// Returns one TCP socket in that namespace, which has begun to connect.
std::vector<int32_t> connectInNetwork(int network, const std::string& address, uint16_t port);

// Where an accepted connection was going before NAT. This one needs no thread of its own.
std::pair<std::string, uint16_t> originalDestination(int socket);

struct FileMount {
  std::string source, target;
  bool isWritable;
};

// Takes each source from this process's mounts, and each target from that namespace's root. Needs Linux 5.2.
void mountIn(int mounts, const std::vector<FileMount>& files);

}  // namespace coppice
