#pragma once

#include <sys/types.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace coppice {

struct Program {
  // The first is the program's path.
  std::vector<std::string> words;
  std::vector<std::string> variables;
  std::string folder;
  // Its standard input, output and errors. None may be below 3.
  std::array<int, 3> streams;
  // A network namespace, or -1 for this process's.
  int network;
};

// Starts it in a session of its own. This moves the calling thread to the program's network.
pid_t spawnProgram(const Program& program);

// SIGSTOP for each of its threads. One for the process goes to its first thread, and stops no other while that one waits
// for a file. Does nothing if the process has gone.
void stopThreads(pid_t process);

// The wait status of a child that has exited, once.
std::optional<int> reap(pid_t child);

}  // namespace coppice
