#include "processes.h"

#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>

#include <filesystem>
#include <memory>

#include "system.h"

namespace coppice {
namespace {

std::vector<char*> pointersTo(const std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  for (const std::string& text : texts) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

pid_t spawnProgram(const Program& program) {
  const auto check = [&](int error) {
    if (error != 0) throw std::system_error(error, std::generic_category(), "start " + program.words.at(0));
  };
  if (program.network >= 0 && setns(program.network, CLONE_NEWNET) < 0) throwErrno("join a network namespace");

  posix_spawn_file_actions_t actions;
  check(posix_spawn_file_actions_init(&actions));
  const std::unique_ptr<posix_spawn_file_actions_t, int (*)(posix_spawn_file_actions_t*)> freeActions(
      &actions, posix_spawn_file_actions_destroy);
  int target = 0;
  for (int stream : program.streams) check(posix_spawn_file_actions_adddup2(&actions, stream, target++));
  check(posix_spawn_file_actions_addchdir_np(&actions, program.folder.c_str()));

  // Node ignores some signals, and a child would inherit that.
  sigset_t all, none;
  sigfillset(&all);
  sigemptyset(&none);
  posix_spawnattr_t attributes;
  check(posix_spawnattr_init(&attributes));
  const std::unique_ptr<posix_spawnattr_t, int (*)(posix_spawnattr_t*)> freeAttributes(&attributes, posix_spawnattr_destroy);
  check(posix_spawnattr_setsigdefault(&attributes, &all));
  check(posix_spawnattr_setsigmask(&attributes, &none));
  check(posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK));

  pid_t child;
  check(posix_spawn(&child, program.words.at(0).c_str(), &actions, &attributes, pointersTo(program.words).data(),
                    pointersTo(program.variables).data()));
  return child;
}

void stopThreads(pid_t process) {
  std::error_code gone;
  std::filesystem::directory_iterator thread("/proc/" + std::to_string(process) + "/task", gone);
  for (; !gone && thread != end(thread); thread.increment(gone)) {
    if (tgkill(process, std::stoi(thread->path().filename()), SIGSTOP) < 0 && errno != ESRCH) throwErrno("stop a thread");
  }
}

std::optional<int> reap(pid_t child) {
  int status;
  const pid_t found = waitpid(child, &status, WNOHANG);
  if (found < 0) throwErrno("wait for a child");
  return found == 0 ? std::nullopt : std::optional(status);
}

}  // namespace coppice
