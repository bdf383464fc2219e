// The Metal back end of the runtime.
#include <fmt/format.h>

#include <algorithm>
#include <mutex>

#include "ferrule/error.h"
#include "ferrule/metal.h"
#include "runtime/driver.h"
#include "runtime/metal/buffers.h"
#include "runtime/metal/copier.h"
#include "runtime/metal/gpu.h"
#include "runtime/metal/pipelines.h"

namespace ferrule::detail {
namespace metal {
namespace {

class MetalDriver final : public Driver {
 public:
  [[nodiscard]] const DeviceInfo& info() const override { return the_gpu().info; }
  /// Metal tells neither the memory's speed nor the number of cores.
  [[nodiscard]] Ceilings ceilings() const override { return {}; }

  [[nodiscard]] std::size_t free_memory() const override {
    require_usable();
    const Pool pool;
    const std::size_t used = selectors::current_allocated_size(the_gpu().device);
    return std::max(info().recommended_working_set, used) - used;
  }

  PageSource& pages() override { return shared_pages_; }
  PageSource* private_pages() override { return &private_pages_; }
  Residency* residency() override { return &residency_; }

  std::optional<LockedPages> lock_host(void* start, std::size_t size_bytes,
                                       Access access) override {
    return views_.open(start, size_bytes, access);
  }
  void unlock_host(void* start, std::size_t size_bytes) noexcept override {
    views_.close(start, size_bytes);
  }

  Pipeline compile(const std::string& name, const std::string& source) override {
    return make_pipeline(compile_library(name, source), name);
  }

  Pipeline compile_library_kernel(const std::string& name, const LibrarySource& source) override {
    {
      const std::lock_guard lock(library_mutex_);
      if (!library_) library_ = open_kernel_library(source.text);
    }
    return make_pipeline(library_, name, source.constants);
  }

  [[nodiscard]] const Pipeline& copy_pipeline() const override { return copy_; }

  void run(std::span<const Launch> launches) override {
    require_usable();
    const Pool pool;
    for (const Launch& launch : launches) launch.kernel->launch(launch, &stream_);
  }

  std::shared_ptr<Fence> fence(Timing timing) override { return stream_.fence(timing); }

  /// Only a private buffer needs this, so its queue is made when first needed.
  void read(void* destination, Address source, std::size_t size_bytes) override {
    require_usable();
    const Pool pool;
    const std::lock_guard lock(read_mutex_);
    if (!read_stream_) read_stream_.emplace(residency_);
    const BoundArg from{reinterpret_cast<void*>(source), size_bytes, Arg::Kind::Read,
                        private_pages_.buffer_at(source)};
    read_stream_->fence(Timing::Off);  // The errors of earlier reads are not this one's.
    read_copier_.copy(*read_stream_, {destination, size_bytes, Arg::Kind::Write}, from, size_bytes);
  }

  [[nodiscard]] void* native_handle() const noexcept override { return the_gpu().device; }
  [[nodiscard]] void* native_queue() const noexcept override { return stream_.queue(); }

 private:
  // The streams come after all that their work uses, since they wait for it as they are destroyed.
  ResidencySets residency_;
  BufferPages shared_pages_{Visibility::Shared, residency_};
  BufferPages private_pages_{Visibility::Private, residency_};
  HostViews views_{residency_};
  std::mutex library_mutex_;
  Object library_;
  Copier copier_;
  Pipeline copy_ =
      function_pipeline("copy", {.device = gpu}, [this](const Launch& launch, void* /*stream*/) {
        copier_.copy(stream_, launch.args[0], launch.args[1], launch.value<std::size_t>(2));
      });
  CommandStream stream_{residency_};
  std::mutex read_mutex_;  ///< Guards the next two.
  Copier read_copier_;
  std::optional<CommandStream> read_stream_;
};

}  // namespace
}  // namespace metal

std::shared_ptr<Driver> open_metal_driver() {
  if (!ferrule::metal::is_available()) {
    throw BackendError(fmt::format("Cannot use Metal: {}.", ferrule::metal::unavailable_reason()));
  }
  metal::require_usable();
  ferrule::metal::nax();  // A FERRULE_NAX that cannot be read is reported now.
  return std::make_shared<metal::MetalDriver>();
}

}  // namespace ferrule::detail
