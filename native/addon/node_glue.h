// Values, errors and promises on their way between JavaScript and C++.
#pragma once

#include <napi.h>
#include <sys/resource.h>

#include <cstring>
#include <thread>

#include "changes.h"

namespace coppice {

// A nice value leaves background work a small share of a busy core, where SCHED_IDLE could starve it.
constexpr int kBackgroundNiceness = 10;

using Info = const Napi::CallbackInfo&;
using Bytes = std::vector<char>;
struct Nothing {};

inline std::string text(Napi::Value value) { return value.As<Napi::String>(); }
inline uint64_t number(Napi::Value value) { return static_cast<uint64_t>(value.As<Napi::Number>().Int64Value()); }
inline Bytes copyOf(Napi::Value value) {
  auto buffer = value.As<Napi::Buffer<char>>();
  return Bytes(buffer.Data(), buffer.Data() + buffer.Length());
}

inline int descriptor(Napi::Value value) { return value.As<Napi::Number>().Int32Value(); }

inline std::vector<std::string> texts(Napi::Value value) {
  auto array = value.As<Napi::Array>();
  std::vector<std::string> all;
  for (uint32_t i = 0; i < array.Length(); i++) all.push_back(text(array.Get(i)));
  return all;
}

inline PageRuns runsFrom(Napi::Value value) {
  auto numbers = value.As<Napi::Uint32Array>();
  return PageRuns(numbers.Data(), numbers.Data() + numbers.ElementLength());
}

inline Napi::ThreadSafeFunction listenerFrom(Napi::Value value) {
  auto listener = Napi::ThreadSafeFunction::New(value.Env(), value.As<Napi::Function>(), "coppice", 0, 1);
  listener.Unref(value.Env());
  return listener;
}

inline Napi::Value toScript(Napi::Env env, Nothing) { return env.Undefined(); }
inline Napi::Value toScript(Napi::Env env, int value) { return Napi::Number::New(env, value); }
inline Napi::Value toScript(Napi::Env env, const Bytes& bytes) { return Napi::Buffer<char>::Copy(env, bytes.data(), bytes.size()); }
template <typename Element>
Napi::Value toScript(Napi::Env env, const std::vector<Element>& values) {
  auto array = Napi::TypedArrayOf<Element>::New(env, values.size());
  std::copy(values.begin(), values.end(), array.Data());
  return array;
}

// `writeChanges` empties it, since the garbage collector knows nothing of its size.
using SharedCopy = std::shared_ptr<const PageCopy>;
inline Napi::Value toScript(Napi::Env env, const SharedCopy& copy) {
  return Napi::External<SharedCopy>::New(env, new SharedCopy(copy), [](Napi::Env, SharedCopy* kept) { delete kept; });
}

inline Napi::Error toError(Napi::Env env, std::exception_ptr failure) try {
  std::rethrow_exception(failure);
} catch (const Napi::Error& error) {
  return error;
} catch (const std::system_error& error) {
  auto converted = Napi::Error::New(env, error.what());
  const char* code = strerrorname_np(error.code().value());
  converted.Set("code", code ? code : "EIO");
  return converted;
} catch (const std::exception& error) {
  return Napi::Error::New(env, error.what());
}

enum class Priority { Normal, Background };

// A thread of its own, so that a long offload never holds up Node's small pool.
template <typename Work>
Napi::Value offThread(Napi::Env env, Priority priority, Work work) {
  auto promise = Napi::Promise::Deferred::New(env);
  auto settle = Napi::ThreadSafeFunction::New(env, Napi::Function(), "coppice", 0, 1);
  std::thread([promise, settle, priority, work = std::move(work)] {
    if (priority == Priority::Background) setpriority(PRIO_PROCESS, static_cast<id_t>(gettid()), kBackgroundNiceness);
    try {
      settle.BlockingCall([promise, result = work()](Napi::Env main, Napi::Function) { promise.Resolve(toScript(main, result)); });
    } catch (const std::exception&) {
      settle.BlockingCall([promise, failure = std::current_exception()](Napi::Env main, Napi::Function) {
        promise.Reject(toError(main, failure).Value());
      });
    }
    settle.Release();
  }).detach();
  return promise.Promise();
}

}  // namespace coppice
