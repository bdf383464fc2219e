// The CUDA back end of the runtime: a queue on a GPU's primary context.
#include <fmt/format.h>

#include <array>
#include <cstring>
#include <memory>
#include <mutex>

#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/cuda.h"
#include "ferrule/error.h"
#include "runtime/cuda/deferred_launches.h"
#include "runtime/cuda/device_facts.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/cuda/fences.h"
#include "runtime/cuda/module_kernel.h"
#include "runtime/cuda/pages.h"
#include "runtime/cuda/replay.h"
#include "runtime/cuda_survey.h"
#include "runtime/driver.h"

namespace ferrule::detail {

namespace cuda {
namespace {

struct Release {
  CUcontext context;
  void operator()(CUstream stream) const noexcept {
    release_in(context, [&] { api().cuStreamDestroy(stream); });
  }
  void operator()(CUevent event) const noexcept {
    release_in(context, [&] { api().cuEventDestroy(event); });
  }
  void operator()(void* host_memory) const noexcept {
    release_in(context, [&] { api().cuMemFreeHost(host_memory); });
  }
};
using StreamHandle = std::unique_ptr<CUstream_st, Release>;
using EventHandle = std::unique_ptr<std::remove_pointer_t<CUevent>, Release>;
using HostMemory = std::unique_ptr<void, Release>;

constexpr std::size_t staging_bytes = 64 * kibibyte;

// The primary context is the one that other CUDA libraries in the process use, so memory can be
// shared with them. It is never released: making it again would take a third of a second.
CUcontext retain_context(int device) {
  CUcontext context = nullptr;
  check(api().cuDevicePrimaryCtxRetain(&context, device), "make a context");
  return context;
}

StreamHandle make_stream(CUcontext context) {
  const ContextScope scope(context);
  CUstream stream = nullptr;
  check(api().cuStreamCreate(&stream, stream_non_blocking), "make a stream");
  return {stream, Release{context}};
}

EventHandle make_event(CUcontext context) {
  const ContextScope scope(context);
  CUevent event = nullptr;
  check(api().cuEventCreate(&event, event_disable_timing), "make an event");
  return {event, Release{context}};
}

HostMemory make_staging(CUcontext context) {
  const ContextScope scope(context);
  void* memory = nullptr;
  check(api().cuMemHostAlloc(&memory, staging_bytes, 0), "allocate page-locked memory");
  return {memory, Release{context}};
}

Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// CUDA refuses a host range that is only partly page-locked, or locked in several parts, so such a
// copy is halved until its pieces are accepted.
void copy(Address destination, Address source, std::size_t size_bytes, CUstream stream) {
  const CUresult result = api().cuMemcpyAsync(destination, source, size_bytes, stream);
  if (result != CUresult::InvalidValue || size_bytes == 1) return check(result, "copy memory");
  const std::size_t half = size_bytes / 2;
  copy(destination, source, half, stream);
  copy(destination + half, source + half, size_bytes - half, stream);
}

Pipeline make_copy_pipeline(DeviceId id) {
  return function_pipeline("copy", {.device = id}, [](const Launch& launch, void* stream) {
    copy(address_of(launch.args[0].address), address_of(launch.args[1].address),
         launch.value<std::size_t>(2), static_cast<CUstream>(stream));
  });
}

class CudaDriver final : public Driver {
 public:
  CudaDriver(DeviceId id, int device)
      : id_(id),
        is_integrated_(is_integrated(device)),
        context_(retain_context(device)),
        stream_(make_stream(context_)),
        side_streams_{make_stream(context_), make_stream(context_)},
        junction_(make_event(context_)),
        read_stream_(make_stream(context_)),
        staging_(make_staging(context_)),
        pages_(make_device_pages(context_, device)),
        events_(std::make_shared<EventPool>(context_)),
        copy_(make_copy_pipeline(id)),
        side_copy_(make_copy_pipeline(id)),
        ceilings_(read_ceilings(device)) {
    const ContextScope scope(context_);
    info_ = read_device_info(device);
  }

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }
  [[nodiscard]] Ceilings ceilings() const override { return ceilings_; }
  PageSource& pages() override { return *pages_; }

  [[nodiscard]] std::size_t free_memory() const override {
    if (is_integrated_) return available_memory();
    const ContextScope scope(context_);
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    check(api().cuMemGetInfo(&free_bytes, &total_bytes), "measure its memory");
    return free_bytes;
  }

  std::optional<LockedPages> lock_host(void* start, std::size_t size_bytes,
                                       Access access) override {
    const ContextScope scope(context_);
    const unsigned flags =
        host_portable | host_device_map | (access == Access::ReadOnly ? host_read_only : 0);
    if (!granted(api().cuMemHostRegister(start, size_bytes, flags))) return std::nullopt;
    CUdeviceptr address = 0;
    if (granted(api().cuMemHostGetDevicePointer(&address, start, 0))) return LockedPages{address};
    api().cuMemHostUnregister(start);
    return std::nullopt;
  }

  void unlock_host(void* start, std::size_t /*size_bytes*/) noexcept override {
    release_in(context_, [&] { api().cuMemHostUnregister(start); });
  }

  Pipeline compile(const std::string& name, const std::string& source) override {
    return build_pipeline(context_, id_, *info_.generation, name, source);
  }

  [[nodiscard]] const Pipeline& copy_pipeline() const override { return copy_; }
  [[nodiscard]] const Pipeline& side_copy_pipeline() const override { return side_copy_; }

  void run(std::span<const Launch> launches) override {
    if (deferred_.start(launches)) return;
    const ContextScope scope(context_);
    std::size_t count = launches.size();
    while (count > 0 && launches[count - 1].kernel == side_copy_.kernel().get()) --count;
    if (count == launches.size()) return replayer_.run(launches);
    for (const StreamHandle& side : side_streams_) order(stream_.get(), side.get());
    replayer_.run(launches.first(count));
    const auto join = [&] {
      for (const StreamHandle& side : side_streams_) order(side.get(), stream_.get());
    };
    try {
      for (const Launch& launch : launches.subspan(count))
        launch.kernel->launch(launch, side_streams_[launch.value<bool>(3) ? 1 : 0].get());
    } catch (...) {
      join();
      throw;
    }
    join();
  }

  std::shared_ptr<Fence> defer(std::span<const Launch> launches) override {
    return deferred_.add(launches);
  }

  std::shared_ptr<Fence> fence(Timing timing) override {
    deferred_.start();
    return events_->record(stream_.get(), timing);
  }

  void read(void* destination, Address source, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    const ContextScope scope(context_);
    const std::lock_guard lock(read_mutex_);
    const bool staged = size_bytes <= staging_bytes;
    copy(address_of(staged ? staging_.get() : destination), source, size_bytes, read_stream_.get());
    check(api().cuStreamSynchronize(read_stream_.get()), "read its memory");
    if (staged) std::memcpy(destination, staging_.get(), size_bytes);
  }

  [[nodiscard]] void* native_handle() const noexcept override { return context_; }
  [[nodiscard]] void* native_queue() const noexcept override { return stream_.get(); }

 private:
  /// What `later` is given from now on runs after what `earlier` has.
  void order(CUstream earlier, CUstream later) const {
    check(api().cuEventRecord(junction_.get(), earlier), "record an event");
    check(api().cuStreamWaitEvent(later, junction_.get(), 0), "wait for an event");
  }

  DeviceId id_;
  bool is_integrated_;
  CUcontext context_;
  StreamHandle stream_;
  StreamHandle capture_stream_ = make_stream(context_);
  Replayer replayer_{context_, stream_.get(), capture_stream_.get()};
  std::array<StreamHandle, 2> side_streams_;  ///< For uploads, and for downloads.
  EventHandle junction_;
  std::mutex read_mutex_;  ///< Guards the next two.
  StreamHandle read_stream_;
  HostMemory staging_;
  std::unique_ptr<PageSource> pages_;
  std::shared_ptr<EventPool> events_;
  DeferredLaunches deferred_{context_, stream_.get(), replayer_, *events_};
  Pipeline copy_;
  Pipeline side_copy_;
  Ceilings ceilings_;
  DeviceInfo info_;
};

}  // namespace
}  // namespace cuda

std::shared_ptr<Driver> open_cuda_driver(int index) {
  std::string reason = ferrule::cuda::unavailable_reason();
  if (reason.empty()) reason = cuda_unsupported_reason(index);
  if (!reason.empty()) throw BackendError(fmt::format("Cannot use cuda:{}: {}.", index, reason));
  int device = 0;
  cuda::check(cuda::api().cuDeviceGet(&device, index), "open the GPU");
  const DeviceId id{DeviceType::Gpu, static_cast<std::int16_t>(index)};
  return std::make_shared<cuda::CudaDriver>(id, device);
}

}  // namespace ferrule::detail
