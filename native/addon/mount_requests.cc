#include <algorithm>
#include <cstdio>
#include <utility>

#include "mount_state.h"

namespace coppice::mount {
namespace {

template <typename Entry, typename Test>
std::list<Entry> take(std::list<Entry>& entries, Test matches) {
  std::list<Entry> taken;
  std::lock_guard lock(state.mutex);
  for (auto next = entries.begin(); next != entries.end();) {
    auto current = next++;
    if (matches(*current)) taken.splice(taken.end(), entries, current);
  }
  return taken;
}

void saveData(Request& request) {
  if (!request.data || !request.saved.empty()) return;
  request.saved.assign(request.data, request.data + request.bytes);
  request.data = request.saved.data();
}

// `fault` is empty for a write that only lacks room.
void holdOrFail(Request request, const std::string& fault) {
  const auto file = request.file;
  std::unique_lock lock(state.mutex);
  if (!file->disk || file->withdrawn) {
    lock.unlock();
    if (!file->disk) fprintf(stderr, "storage: %s: %s\n", file->name.c_str(), fault.c_str());
    return void(fuse_reply_err(request.handle, EIO));
  }
  if (file->fault.empty()) file->fault = fault;
  request.heldSince = file->heldSince.lock();
  const bool isNews = !request.heldSince || !file->fault.empty();
  if (!request.heldSince) file->heldSince = request.heldSince = std::make_shared<Clock::time_point>(Clock::now());
  saveData(request);
  state.held.push_back(std::move(request));
  lock.unlock();
  if (isNews) state.listeners.onHold(file->name);
}

std::optional<Miss> attempt(Request& request) {
  File& file = *request.file;
  if (request.data) {
    if (auto miss = file.disk->write(request.data, request.bytes, request.offset)) return miss;
    fuse_reply_write(request.handle, request.bytes);
    return std::nullopt;
  }
  thread_local std::vector<char> buffer(kPageBytes);
  if (buffer.size() < request.bytes) buffer.resize(request.bytes);
  auto miss = file.disk ? file.disk->read(buffer.data(), request.bytes, request.offset)
                        : file.image->read(buffer.data(), request.bytes, request.offset);
  if (!miss) fuse_reply_buf(request.handle, buffer.data(), request.bytes);
  return miss;
}

}  // namespace

void serve(Request request) try {
  while (auto miss = attempt(request)) {
    {
      std::unique_lock lock(state.mutex);
      if (request.file->withdrawn) throw std::system_error(EIO, std::generic_category(), "read a withdrawn file");
      // Checked under the lock that `retry` takes, so that a page which just arrived is not waited for.
      if (miss->layer->has(miss->page)) continue;
      if (refuseAsGuess(*request.file, request)) {
        lock.unlock();
        return void(fuse_reply_err(request.handle, EIO));
      }
      saveData(request);
      request.heldSince.reset();
      if (!request.data && !std::exchange(request.hasWaited, true)) state.readsThatWaited++;
      state.waiting.push_back({*miss, std::move(request)});
    }
    return state.listeners.onMiss(*miss);
  }
} catch (const std::system_error& error) {
  const bool mayPass = request.data && isLackOfRoom(error);
  holdOrFail(std::move(request), mayPass ? "" : error.what());
}

void failAll(const std::shared_ptr<File>& file) {
  for (Waiting& waiting : take(state.waiting, [&](const Waiting& entry) { return entry.request.file == file; })) {
    fuse_reply_err(waiting.request.handle, EIO);
  }
  for (Request& request : take(state.held, [&](const Request& entry) { return entry.file == file; })) {
    fuse_reply_err(request.handle, EIO);
  }
}

void retryWrites() {
  auto held = take(state.held, [](const Request& entry) { return entry.file->fault.empty(); });
  for (Request& request : held) serve(std::move(request));
}

void failDisk(const std::string& name) { failAll(diskNamed(name)); }

std::pair<uint64_t, uint64_t> countReads() {
  const uint64_t waited = state.readsThatWaited;
  return {state.reads, waited};
}

bool isAwaited(const std::string& layerPath, uint64_t page) {
  std::lock_guard lock(state.mutex);
  return std::any_of(state.waiting.begin(), state.waiting.end(), [&](const Waiting& entry) {
    return entry.miss.page == page && entry.miss.layer->path() == layerPath;
  });
}

void retry(const Layer& layer) {
  auto arrived = [&](const Waiting& entry) {
    return entry.miss.layer.get() == &layer && entry.miss.layer->has(entry.miss.page);
  };
  for (Waiting& waiting : take(state.waiting, arrived)) serve(std::move(waiting.request));
}

void fail(const Layer& layer, uint64_t firstPage, uint64_t pages) {
  auto doomed = [&](const Waiting& entry) {
    return entry.miss.layer.get() == &layer && entry.miss.page >= firstPage && entry.miss.page - firstPage < pages;
  };
  for (Waiting& waiting : take(state.waiting, doomed)) {
    holdOrFail(std::move(waiting.request), "its data is damaged or missing in the store");
  }
}

}  // namespace coppice::mount
