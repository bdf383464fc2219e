// All that the runtime asks of a back end. A driver has no policy: the allocator, the queue and the
// pipeline cache are the same for every device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "ferrule/device.h"
#include "runtime/compile/kernel.h"

namespace ferrule::detail {

/// Address ranges, and memory to back parts of them. Addresses and sizes are multiples of the
/// granule. The allocator calls it from one thread at a time, and only for memory that no queued
/// work uses.
class PageSource {
 public:
  virtual ~PageSource() = default;

  /// A power of two.
  [[nodiscard]] virtual std::size_t granule() const = 0;
  /// Addresses with no memory behind them; none if the system refuses.
  virtual std::optional<Address> reserve(std::size_t size_bytes) = 0;
  /// Gives back a whole reservation, none of which is committed.
  virtual void release(Address start, std::size_t size_bytes) noexcept = 0;
  /// Backs part of one reservation. If the system refuses, backs none of it and returns false.
  virtual bool commit(Address start, std::size_t size_bytes) = 0;
  /// Any committed granules, however they were grouped when they were committed.
  virtual void decommit(Address start, std::size_t size_bytes) noexcept = 0;

  /// If so, a reservation has all its memory from the start and until it is released, its size is
  /// any number of the system's pages, and `commit` and `decommit` are not called.
  [[nodiscard]] virtual bool is_indivisible() const { return false; }
  /// Safe from any thread.
  [[nodiscard]] virtual NativeBuffer buffer_at(Address /*address*/) const { return {}; }
};

/// Pages of the host, as a device addresses them.
struct LockedPages {
  Address address = 0;
  NativeBuffer native = {};
};

/// The wired limit of a device that wires its own buffers. Safe from any thread.
class Residency {
 public:
  virtual ~Residency() = default;

  [[nodiscard]] virtual bool is_supported() const = 0;
  /// Returns the previous limit.
  virtual std::size_t set_limit(std::size_t limit) = 0;
  virtual void report(MemoryStats& stats) const = 0;
};

/// A point in a queue. Safe from several threads at once.
class Fence {
 public:
  virtual ~Fence() = default;

  /// Both throw BackendError if the device has failed.
  [[nodiscard]] virtual bool passed() const = 0;
  virtual void wait() const = 0;
  /// Device time between two timed fences that have passed.
  [[nodiscard]] virtual double seconds_since(const Fence& earlier) const = 0;
};

enum class Timing : std::uint8_t { Off, On };
enum class Access : std::uint8_t { ReadOnly, ReadWrite };

/// The most that a device can do, for the profile. 0 where unknown.
struct Ceilings {
  double bytes_per_second = 0;
  double flops_per_second = 0;
};

struct LibrarySource {
  std::string text;
  /// Those that are not written into the text.
  Constants constants = {};
};

/// One native queue on one device. Every call works from any thread and leaves that thread's
/// native state as it found it.
class Driver {
 public:
  virtual ~Driver() = default;

  [[nodiscard]] virtual const DeviceInfo& info() const = 0;
  [[nodiscard]] virtual Ceilings ceilings() const = 0;
  [[nodiscard]] virtual std::size_t free_memory() const = 0;
  virtual PageSource& pages() = 0;
  /// Memory that the host cannot address, on a GPU whose `pages` it can.
  virtual PageSource* private_pages() { return nullptr; }
  /// Null if wiring is done by `lock_host`.
  virtual Residency* residency() { return nullptr; }

  /// Lets the device address whole pages of host memory, which stay resident while it does. None if
  /// the system refuses.
  virtual std::optional<LockedPages> lock_host(void* start, std::size_t size_bytes,
                                               Access access) = 0;
  virtual void unlock_host(void* start, std::size_t size_bytes) noexcept = 0;

  /// Builds the entry point `name` of source whose includes are already inlined. Runs on several
  /// threads at once. Throws PipelineError.
  virtual Pipeline compile(const std::string& name, const std::string& source) = 0;
  /// The same for a kernel of the library.
  virtual Pipeline compile_library_kernel(const std::string& name, const LibrarySource& source) {
    return compile(name, source.text);
  }
  /// Takes (destination, source, std::size_t bytes). Either side may be plain host memory.
  [[nodiscard]] virtual const Pipeline& copy_pipeline() const = 0;
  /// The same, and then a bool: whether it goes to the host. Where such copies end a command
  /// buffer, they may run beside the rest of it.
  [[nodiscard]] virtual const Pipeline& side_copy_pipeline() const { return copy_pipeline(); }

  /// Starts the launches, each after the one before and after all earlier calls. The CPU finishes
  /// them before it returns. One thread at a time calls `run` and `fence`.
  virtual void run(std::span<const Launch> launches) = 0;
  /// As `run` and `fence` together, but the launches may wait for the next call of either, or for a
  /// wait on the result, and then start as one with those. Null, with nothing done, if that gains
  /// nothing.
  virtual std::shared_ptr<Fence> defer(std::span<const Launch> /*launches*/) { return nullptr; }
  /// Whether `run` may block for more than a moment. See Note [Cancellation].
  [[nodiscard]] virtual bool takes_long(std::span<const Launch> /*launches*/) const {
    return false;
  }
  /// Passes when all that was started is done.
  virtual std::shared_ptr<Fence> fence(Timing timing) = 0;

  /// Copies to the host now, without waiting for the queue: the bytes are known to be written.
  virtual void read(void* destination, Address source, std::size_t size_bytes) = 0;

  [[nodiscard]] virtual void* native_handle() const noexcept = 0;
  [[nodiscard]] virtual void* native_queue() const noexcept = 0;
};

// Each back end defines its own of these.
std::shared_ptr<Driver> open_cpu_driver();
/// 0 unless `cuda::is_available()`. Makes no context.
int cuda_device_count();
/// Each call makes a new queue. Throws BackendError.
std::shared_ptr<Driver> open_cuda_driver(int index);
/// Whether this is a Mac, with or without a GPU that ferrule can use.
bool has_metal_framework();
/// Throws BackendError.
std::shared_ptr<Driver> open_metal_driver();

}  // namespace ferrule::detail
