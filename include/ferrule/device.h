// A handle on a device: its facts, memory, kernels and queue.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/buffer.h"
#include "ferrule/command_buffer.h"
#include "ferrule/device_id.h"
#include "ferrule/memory.h"
#include "ferrule/pipeline.h"

namespace ferrule {

namespace detail {
struct DeviceState;
}

enum class Backend : std::uint8_t { Cpu, Cuda, Metal };

struct DeviceInfo {
  Backend backend = Backend::Cpu;
  std::string name;
  std::string architecture;                ///< "x86_64", "sm_90", "applegpu_g16s".
  std::optional<int> generation;           ///< 90 for sm_90, 16 for applegpu_g16s.
  std::optional<char> architecture_class;  ///< Metal only.
  std::uint64_t registry_id = 0;
  std::size_t memory_size = 0;
  std::size_t recommended_working_set = 0;
  std::size_t max_buffer_length = 0;
  std::uint32_t max_threads_per_threadgroup = 0;
  bool has_unified_memory = false;
  /// Threads of the CPU pool; multiprocessors on CUDA; on Metal, cores as its class suggests.
  int compute_units = 0;
  std::string uuid;        ///< CUDA only.
  std::string pci_bus_id;  ///< CUDA only.
};

/// Cheap to copy, and safe from any thread.
class Device {
 public:
  /// A new handle on the best GPU, with its own allocator, queue and pipeline cache.
  static std::optional<Device> system_default();
  /// The process's one handle on the best GPU, which arrays use.
  static std::optional<Device> shared();
  static const Device& cpu();
  /// The process's one handle on that device. Throws BackendError, saying why, if there is none.
  static const Device& get(DeviceId id);
  /// The CPU, then every GPU.
  static std::vector<Device> all();

  explicit Device(std::shared_ptr<detail::DeviceState> state) : state_(std::move(state)) {}
  friend bool operator==(const Device&, const Device&) = default;

  [[nodiscard]] DeviceId id() const noexcept;
  [[nodiscard]] const DeviceInfo& info() const noexcept;
  /// What the system says is free now, whoever holds the rest.
  [[nodiscard]] std::size_t free_memory() const;

  // As in memory.h, for this handle.
  [[nodiscard]] MemoryStats memory() const;
  void reset_peak_memory() const;
  void clear_cache() const;
  std::size_t set_memory_limit(std::size_t limit, bool relaxed = false) const;
  std::size_t set_cache_limit(std::size_t limit) const;
  std::size_t set_wired_limit(std::size_t limit) const;
  [[nodiscard]] bool can_wire() const;

  /// Zero-filled memory that the host and the device both address.
  [[nodiscard]] Buffer alloc_shared(std::size_t size_bytes) const;
  /// Memory for the device alone, with undefined contents.
  [[nodiscard]] Buffer alloc_private(std::size_t size_bytes) const;
  /// A read-only buffer over a whole file, counted as mapped.
  [[nodiscard]] Buffer map_file(const std::filesystem::path& path) const;
  /// A buffer over the caller's memory: a CUdeviceptr on CUDA, and elsewhere host memory. It counts
  /// in no statistic. `on_release` runs, on any thread, once nothing uses it.
  [[nodiscard]] Buffer wrap(void* address, std::size_t size_bytes,
                            std::function<void()> on_release = {}) const;

  /// A kernel of the library, compiled once for each name and set of constants.
  [[nodiscard]] Pipeline pipeline(std::string_view name, const Constants& constants = {}) const;
  /// Compiles the entry point `name`. `make_source` is called only if no kernel of that name was
  /// compiled on this handle before. GPUs only.
  [[nodiscard]] Pipeline pipeline_from_source(
      std::string_view name, const std::function<std::string()>& make_source) const;

  [[nodiscard]] CommandBuffer command_buffer() const;
  /// How many command buffers are committed and unfinished.
  [[nodiscard]] std::size_t in_flight() const;
  /// Blocks until fewer than `count` are in flight; 0 counts as 1.
  void wait_for_capacity(std::size_t count) const;
  /// Blocks until all work committed so far is done. Errors stay with their `Submitted`.
  void drain() const;

  /// The CUcontext and the CUstream on CUDA, the MTLDevice and the MTLCommandQueue on Metal, and
  /// null on the CPU.
  [[nodiscard]] void* native_handle() const noexcept;
  [[nodiscard]] void* native_queue() const noexcept;

  [[nodiscard]] detail::DeviceState& state() const noexcept { return *state_; }

 private:
  std::shared_ptr<detail::DeviceState> state_;
};

}  // namespace ferrule
