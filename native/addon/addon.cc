// Bindings only. native/addon.ts gives each function's type and meaning.
#include <sys/file.h>
#include <sys/mman.h>
#include <x86intrin.h>
#include <zstd.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

#include "changes.h"
#include "mount.h"
#include "namespaces.h"
#include "node_glue.h"
#include "processes.h"

namespace coppice {
namespace {

constexpr int kCompressionLevel = 1;

// Held and partial layers have state that must outlast the images that use them.
struct Kept {
  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<Layer>> layers;
}& kept = *new Kept;

std::shared_ptr<Layer> keep(std::shared_ptr<Layer> layer) {
  std::lock_guard lock(kept.mutex);
  return kept.layers[layer->path()] = layer;
}

std::shared_ptr<Layer> stopKeeping(const std::string& path) {
  std::lock_guard lock(kept.mutex);
  auto entry = kept.layers.extract(path);
  return entry.empty() ? nullptr : entry.mapped();
}

std::shared_ptr<const Image> imageFrom(Napi::Value value) {
  auto description = value.As<Napi::Object>();
  auto numbers = description.Get("extents").As<Napi::Uint32Array>();
  std::vector<Extent> extents(numbers.ByteLength() / sizeof(Extent));
  if (!extents.empty()) memcpy(extents.data(), numbers.Data(), extents.size() * sizeof(Extent));
  auto paths = description.Get("layers").As<Napi::Array>();
  std::vector<std::shared_ptr<Layer>> layers;
  for (uint32_t i = 0; i < paths.Length(); i++) layers.push_back(Layer::open(text(paths.Get(i))));
  return std::make_shared<Image>(number(description.Get("pages")), std::move(extents), std::move(layers));
}

Napi::Value startMount(Info info) {
  auto onMiss = [report = listenerFrom(info[2])](const Miss& miss) {
    report.NonBlockingCall([path = miss.layer->path(), page = miss.page](Napi::Env env, Napi::Function listener) {
      listener.Call({Napi::String::New(env, path), Napi::Number::New(env, static_cast<double>(page))});
    });
  };
  auto onHold = [report = listenerFrom(info[3])](const std::string& name) {
    report.NonBlockingCall([name](Napi::Env env, Napi::Function listener) { listener.Call({Napi::String::New(env, name)}); });
  };
  mount::start(text(info[0]), static_cast<unsigned>(number(info[1])), {onMiss, onHold});
  return info.Env().Undefined();
}

Napi::Value exposeMemory(Info info) {
  return Napi::Number::New(info.Env(), static_cast<double>(mount::expose(text(info[0]), imageFrom(info[1]), nullptr)));
}

Napi::Value exposeDisk(Info info) {
  auto image = imageFrom(info[1]);
  mount::expose(text(info[0]), image, std::make_shared<Disk>(image, text(info[2])));
  return info.Env().Undefined();
}

Napi::Value withdraw(Info info) {
  mount::withdraw(text(info[0]));
  return info.Env().Undefined();
}

Napi::Value sealDisk(Info info) {
  mount::findDisk(text(info[0]))->seal();
  return info.Env().Undefined();
}

Napi::Value markDisk(Info info) {
  mount::findDisk(text(info[0]))->mark();
  return info.Env().Undefined();
}

Napi::Value confirmMark(Info info) {
  mount::findDisk(text(info[0]))->confirmMark();
  return info.Env().Undefined();
}

Napi::Value writtenPages(Info info) {
  return toScript(info.Env(), mount::findDisk(text(info[0]))->writtenPages(info[1].ToBoolean()));
}

Napi::Value keepOnlyPages(Info info) {
  return offThread(info.Env(), Priority::Background, [path = text(info[0]), runs = runsFrom(info[1])] {
    keepOnly(path, runs);
    return Nothing{};
  });
}

Napi::Value copyPages(Info info) {
  auto numbers = info[1].As<Napi::Float64Array>();
  std::vector<DirtyRun> dirty;
  for (size_t i = 0; i + 2 < numbers.ElementLength(); i += 3) {
    dirty.push_back({static_cast<uint64_t>(numbers[i]), static_cast<uint64_t>(numbers[i + 1]), static_cast<uint64_t>(numbers[i + 2])});
  }
  return offThread(info.Env(), Priority::Normal,
                   [pid = static_cast<pid_t>(number(info[0])), dirty = std::move(dirty), disk = mount::findDisk(text(info[2])),
                    diskRuns = runsFrom(info[3])] { return std::make_shared<const PageCopy>(pid, dirty, *disk, diskRuns); });
}

Napi::Value writeChanges(Info info) {
  SharedCopy copy = std::move(*info[0].As<Napi::External<SharedCopy>>().Data());
  if (!copy) throw std::logic_error("write a copy twice");
  return offThread(info.Env(), Priority::Normal,
                   [copy, path = text(info[1]), before = imageFrom(info[2])] { return copy->writeChanges(path, *before); });
}

Napi::Value diskState(Info info) {
  const auto [heldFor, writtenBytes, fault] = mount::diskState(text(info[0]));
  auto state = Napi::Object::New(info.Env());
  state.Set("writtenBytes", static_cast<double>(writtenBytes));
  if (heldFor) state.Set("heldForMs", static_cast<double>(heldFor->count()));
  if (!fault.empty()) state.Set("fault", fault);
  return state;
}

Napi::Value retryWrites(Info info) {
  return offThread(info.Env(), Priority::Normal, [] {
    mount::retryWrites();
    return Nothing{};
  });
}

Napi::Value failDisk(Info info) {
  mount::failDisk(text(info[0]));
  return info.Env().Undefined();
}

Napi::Value expectFreeze(Info info) {
  mount::findDisk(text(info[0]))->expectFreeze(std::chrono::milliseconds(number(info[1])));
  return info.Env().Undefined();
}

Napi::Value flushDisk(Info info) {
  return offThread(info.Env(), Priority::Normal, [disk = mount::findDisk(text(info[0]))] {
    disk->flush();
    return Nothing{};
  });
}

Napi::Value countReads(Info info) {
  const auto [reads, waited] = mount::countReads();
  auto counts = Napi::Object::New(info.Env());
  counts.Set("hit", static_cast<double>(reads - waited));
  counts.Set("miss", static_cast<double>(waited));
  return counts;
}

Napi::Value findAnonymous(Info info) {
  auto pid = static_cast<pid_t>(number(info[0]));
  bool allowScanIoctl = info[3].ToBoolean();
  return offThread(info.Env(), Priority::Normal, [=, address = number(info[1]), pages = number(info[2])] {
    return findAnonymousPages(pid, address, pages, allowScanIoctl);
  });
}

Napi::Value findMapped(Info info) {
  auto pid = static_cast<pid_t>(number(info[0]));
  return offThread(info.Env(), Priority::Normal, [=, address = number(info[1]), pages = number(info[2])] {
    return findMappedPages(pid, address, pages);
  });
}

Napi::Value prefetchPages(Info info) {
  return offThread(info.Env(), Priority::Normal, [path = text(info[0]), runs = runsFrom(info[1])] {
    prefetch(path, runs);
    return Nothing{};
  });
}

Napi::Value findDataPages(Info info) { return toScript(info.Env(), findData(text(info[0]))); }

Napi::Value sparsifyFile(Info info) {
  return offThread(info.Env(), Priority::Normal, [path = text(info[0])] { return sparsify(path); });
}

Napi::Value reserveLayer(Info info) {
  return offThread(info.Env(), Priority::Normal, [path = text(info[0]), bytes = number(info[1])] {
    Layer::reserveFile(path, bytes);
    return Nothing{};
  });
}

Napi::Value holdLayer(Info info) {
  auto numbers = info[2].As<Napi::Float64Array>();
  std::vector<Holder::Span> spans;
  for (size_t i = 0; i + 1 < numbers.ElementLength(); i += 2) {
    spans.push_back({static_cast<uint64_t>(numbers[i]), static_cast<uint64_t>(numbers[i + 1]) * kPageBytes});
  }
  auto holder = std::make_shared<Holder>(static_cast<pid_t>(number(info[1])), std::move(spans));
  return offThread(info.Env(), Priority::Normal, [holder, path = text(info[0])] {
    keep(Layer::hold(path, holder));
    return Nothing{};
  });
}

Napi::Value offloadLayer(Info info) {
  return offThread(info.Env(), Priority::Background, [layer = Layer::open(text(info[0]))] {
    layer->offload();
    stopKeeping(layer->path());
    return Nothing{};
  });
}

Napi::Value forgetLayer(Info info) {
  if (auto layer = stopKeeping(text(info[0]))) layer->abandon();
  return info.Env().Undefined();
}

Napi::Value fillLayer(Info info) {
  auto layer = Layer::open(text(info[0]));
  return offThread(info.Env(), Priority::Normal, [layer, page = number(info[1]), data = copyOf(info[2])] {
    layer->fill(page, data.data(), data.size());
    mount::retry(*layer);
    return Nothing{};
  });
}

Napi::Value failReads(Info info) {
  mount::fail(*Layer::open(text(info[0])), number(info[1]), number(info[2]));
  return info.Env().Undefined();
}

Napi::Value evictPages(Info info) {
  keep(Layer::open(text(info[0])))->evict(number(info[1]), number(info[2]));
  return info.Env().Undefined();
}

Napi::Value lastUses(Info info) { return toScript(info.Env(), Layer::open(text(info[0]))->lastUses()); }

Napi::Value tryLock(Info info) {
  bool locked = flock(static_cast<int>(number(info[0])), LOCK_EX | LOCK_NB) == 0;
  if (!locked && errno != EWOULDBLOCK) throwErrno("lock a file");
  return Napi::Boolean::New(info.Env(), locked);
}

Napi::Value readTimestampCounter(Info info) { return Napi::BigInt::New(info.Env(), static_cast<uint64_t>(__rdtsc())); }

Napi::Value newNetwork(Info info) { return offThread(info.Env(), Priority::Normal, createNetwork); }

Napi::Value bindSockets(Info info) {
  return offThread(info.Env(), Priority::Normal, [network = number(info[0]), address = text(info[1]), port = number(info[2])] {
    return bindInNetwork(static_cast<int>(network), address, static_cast<uint16_t>(port));
  });
}

Napi::Value connectSocket(Info info) {
  return offThread(info.Env(), Priority::Normal, [network = descriptor(info[0]), address = text(info[1]), port = number(info[2])] {
    return connectInNetwork(network, address, static_cast<uint16_t>(port));
  });
}

Napi::Value findDestination(Info info) {
  const auto [address, port] = originalDestination(descriptor(info[0]));
  auto result = Napi::Object::New(info.Env());
  result.Set("address", address);
  result.Set("port", port);
  return result;
}

Napi::Value mountFiles(Info info) {
  auto given = info[1].As<Napi::Array>();
  std::vector<FileMount> files;
  for (uint32_t i = 0; i < given.Length(); i++) {
    auto file = given.Get(i).As<Napi::Object>();
    files.push_back({text(file.Get("source")), text(file.Get("target")), file.Get("isWritable").ToBoolean()});
  }
  return offThread(info.Env(), Priority::Normal, [mounts = descriptor(info[0]), files = std::move(files)] {
    mountIn(mounts, files);
    return Nothing{};
  });
}

Napi::Value spawn(Info info) {
  Program program{texts(info[0]), texts(info[1]), text(info[2]),
                  {descriptor(info[3]), descriptor(info[4]), descriptor(info[5])}, descriptor(info[6])};
  return offThread(info.Env(), Priority::Normal, [program = std::move(program)] { return spawnProgram(program); });
}

Napi::Value stopEveryThread(Info info) {
  stopThreads(static_cast<pid_t>(number(info[0])));
  return info.Env().Undefined();
}

Napi::Value reapChild(Info info) {
  const auto status = reap(static_cast<pid_t>(number(info[0])));
  return status ? toScript(info.Env(), *status) : info.Env().Undefined();
}

Napi::Value createMemoryFile(Info info) {
  return toScript(info.Env(), Descriptor(memfd_create("coppice", MFD_CLOEXEC), "make a file in memory").release());
}

size_t checked(size_t zstdResult) {
  if (ZSTD_isError(zstdResult)) throw std::runtime_error(std::string("zstd: ") + ZSTD_getErrorName(zstdResult));
  return zstdResult;
}

Napi::Value compress(Info info) {
  return offThread(info.Env(), Priority::Background, [input = copyOf(info[0])] {
    Bytes output(ZSTD_compressBound(input.size()));
    output.resize(checked(ZSTD_compress(output.data(), output.size(), input.data(), input.size(), kCompressionLevel)));
    return output;
  });
}

Napi::Value decompress(Info info) {
  return offThread(info.Env(), Priority::Normal, [input = copyOf(info[0]), maxBytes = number(info[1])] {
    Bytes output(maxBytes);
    output.resize(checked(ZSTD_decompress(output.data(), output.size(), input.data(), input.size())));
    return output;
  });
}

Napi::Value fillChunks(Info info) {
  std::vector<Bytes> chunks;
  auto buffers = info[2].As<Napi::Array>();
  for (uint32_t i = 0; i < buffers.Length(); i++) chunks.push_back(copyOf(buffers.Get(i)));
  auto layer = Layer::open(text(info[0]));
  return offThread(info.Env(), Priority::Normal, [layer, firstBlock = number(info[1]), chunks = std::move(chunks)] {
    Bytes block(kBlockPages * kPageBytes);
    PageRuns filled;
    for (size_t i = 0; i < chunks.size(); i++) {
      const uint64_t page = (firstBlock + i) * kBlockPages;
      const size_t bytes = checked(ZSTD_decompress(block.data(), block.size(), chunks[i].data(), chunks[i].size()));
      layer->fill(page, block.data(), bytes);
      mount::retry(*layer);
      appendRun(filled, page, bytes / kPageBytes);
    }
    return filled;
  });
}

Napi::Value expectReads(Info info) {
  mount::expectReads(text(info[0]), runsFrom(info[1]));
  return info.Env().Undefined();
}

Napi::Value isAwaited(Info info) { return Napi::Boolean::New(info.Env(), mount::isAwaited(text(info[0]), number(info[1]))); }

Napi::Value observe(Info info) {
  mount::observe(text(info[0]), text(info[1]));
  return info.Env().Undefined();
}

Napi::Value firstReads(Info info) { return toScript(info.Env(), mount::firstReads(text(info[0]))); }

Napi::Object initialise(Napi::Env env, Napi::Object exports) {
  const std::pair<const char*, Napi::Value (*)(Info)> functions[] = {
      {"mount", startMount},      {"exposeMemory", exposeMemory}, {"exposeDisk", exposeDisk},
      {"mountIn", mountFiles},    {"spawn", spawn}, {"reap", reapChild}, {"createMemoryFile", createMemoryFile},
      {"withdraw", withdraw},     {"sealDisk", sealDisk},         {"findAnonymousPages", findAnonymous},
      {"sparsify", sparsifyFile}, {"holdLayer", holdLayer},       {"offloadLayer", offloadLayer},
      {"fillLayer", fillLayer},   {"forgetLayer", forgetLayer},   {"failReads", failReads},
      {"evictPages", evictPages}, {"lastUses", lastUses},         {"compress", compress},
      {"decompress", decompress}, {"tryLock", tryLock},           {"readTimestampCounter", readTimestampCounter},
      {"createNetwork", newNetwork}, {"bindInNetwork", bindSockets}, {"diskState", diskState},
      {"countReads", countReads}, {"findMappedPages", findMapped}, {"prefetch", prefetchPages},
      {"findData", findDataPages}, {"retryWrites", retryWrites}, {"failDisk", failDisk},
      {"markDisk", markDisk}, {"writtenPages", writtenPages}, {"keepOnly", keepOnlyPages},
      {"confirmMark", confirmMark}, {"copyPages", copyPages}, {"writeChanges", writeChanges}, {"reserveLayer", reserveLayer},
      {"expectFreeze", expectFreeze}, {"flushDisk", flushDisk},
      {"fillChunks", fillChunks}, {"firstReads", firstReads}, {"expectReads", expectReads}, {"isAwaited", isAwaited},
      {"connectInNetwork", connectSocket}, {"originalDestination", findDestination},
      {"observe", observe}, {"stopThreads", stopEveryThread},
  };
  for (auto [name, function] : functions) {
    exports.Set(name, Napi::Function::New(env, [call = function](Info info) {
                  try {
                    return call(info);
                  } catch (const std::exception&) {
                    throw toError(info.Env(), std::current_exception());
                  }
                }));
  }
  return exports;
}

}  // namespace
}  // namespace coppice

static Napi::Object initialiseModule(Napi::Env env, Napi::Object exports) { return coppice::initialise(env, exports); }
NODE_API_MODULE(coppice, initialiseModule)
