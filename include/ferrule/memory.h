// Memory statistics and limits. Sizes are bytes; every setter returns the previous value.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ferrule/device_id.h"
#include "ferrule/dtype.h"
#include "ferrule/shape.h"

namespace ferrule {

/// One consistent reading. `active + mapped + cache + fragmented` is what the device holds.
struct MemoryStats {
  std::size_t active = 0;  ///< Live buffers, at their rounded sizes; mapped files left out.
  std::size_t peak = 0;
  std::size_t mapped = 0;  ///< Live mappings of files, in whole pages.
  std::size_t active_with_mapped = 0;
  std::size_t peak_with_mapped = 0;
  std::size_t cache = 0;       ///< Freed memory that is kept for reuse.
  std::size_t fragmented = 0;  ///< The rest of the pages that live buffers lie in.
  std::size_t memory_limit = 0;
  std::size_t cache_limit = 0;
  std::size_t wired_limit = 0;
  std::size_t wired = 0;
  std::size_t wired_mapped = 0;
  std::uint64_t system_allocations = 0;  ///< How often pages were taken from the system.
  std::size_t residency_sets = 0;        ///< Metal only.
  // The process's own memory, which no limit covers. These are estimates, and the same for every
  // device.
  std::size_t graphs = 0;  ///< The nodes of arrays, lazy or not.
  std::size_t plans = 0;
  std::size_t executables = 0;
};

/// A live buffer, or one that a prediction foresees.
struct BufferInfo {
  std::size_t bytes = 0;  ///< As it counts in the statistics.
  Shape shape;
  std::optional<Dtype> dtype;  ///< None, with no shape, unless it holds one array.
  std::string op;              ///< What made it.
  std::string file;            ///< If it is a mapping.
  std::string where;           ///< The user's source line, under FERRULE_TRACE_MEMORY.
};

namespace memory {

/// The machine's memory; 0 where the system does not say.
std::size_t physical_memory();

MemoryStats stats(DeviceId device = default_device());
/// Held by live arrays and buffers, mapped files included, the cache not.
std::size_t active_memory(DeviceId device = default_device());
/// The highest `active_memory` since the start or the last reset.
std::size_t peak_memory(DeviceId device = default_device());
void reset_peak_memory(DeviceId device = default_device());
std::size_t cache_memory(DeviceId device = default_device());
void clear_cache(DeviceId device = default_device());

/// What the device holds never passes `limit`: a request that cannot be made to fit throws
/// OutOfMemory, or with `relaxed` goes past it. Neither lifts a limit that the environment has set.
std::size_t set_memory_limit(std::size_t limit, bool relaxed = false,
                             DeviceId device = default_device());
/// Trims the cache at once; 0 turns caching off. Until it is set, it follows the memory limit.
std::size_t set_cache_limit(std::size_t limit, DeviceId device = default_device());
/// Keeps up to `limit` bytes of buffers, mapped ones too, resident.
std::size_t set_wired_limit(std::size_t limit, DeviceId device = default_device());
/// If not, a wired limit is recorded and nothing is wired.
bool can_wire(DeviceId device = default_device());

/// Every live buffer, the largest first.
std::vector<BufferInfo> snapshot(DeviceId device = default_device());
/// A row for each of the first `most_rows` buffers, and one for all the rest.
std::string table(std::span<const BufferInfo> buffers, std::size_t most_rows = 30);

/// While spilling is on, a request at the limit makes room: weights that came from a file are
/// dropped, and other idle arrays move from a GPU to the host, and from the host to a private file
/// in `directory` (by default TMPDIR, or else /var/tmp). It holds for all devices. Throws IoError,
/// and changes nothing, if no file can be made there.
bool set_spill(bool on, const std::optional<std::filesystem::path>& directory = {});
bool is_spilling();

/// Sets the memory limit, and restores the one before it when it is destroyed.
class [[nodiscard]] LimitScope {
 public:
  LimitScope(std::size_t limit, bool relaxed, DeviceId device);
  LimitScope(const LimitScope&) = delete;
  LimitScope& operator=(const LimitScope&) = delete;
  ~LimitScope();

 private:
  DeviceId device_;
  bool was_relaxed_;
  std::size_t previous_;
};

inline LimitScope limit(std::size_t limit, bool relaxed = false,
                        DeviceId device = default_device()) {
  return {limit, relaxed, device};
}

/// Reads a size as people type it: "8GiB", "8 gb", "1.5G", or "80%" of the device's memory.
std::size_t parse_size(std::string_view text, DeviceId device = default_device());
/// "1.50 GiB".
std::string format_size(std::size_t size_bytes);

}  // namespace memory
}  // namespace ferrule
