// The process's own memory, which lies in malloc's heap and under no limit: counting it, and giving
// it back.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ferrule/memory.h"

namespace ferrule::detail {

enum class Footprint : std::uint8_t { Executables, Plans, Graphs };

/// A cache keeps this much at a `clear_cache`, which programs call in their loops.
inline constexpr std::size_t bytes_kept_by_clearing = std::size_t{8} << 20;

struct FootprintOwner {
  std::size_t (*size_bytes)();
  /// For `clear_cache`.
  void (*clear)() = nullptr;
  /// Before the heap is trimmed, for the blocks that the calling thread keeps to use again.
  void (*free_spares)() noexcept = nullptr;
};
/// While the library is loaded. It returns true.
bool set_owner(Footprint part, FootprintOwner owner) noexcept;

void report_footprint(MemoryStats& stats);
void clear_footprint();

/// malloc keeps freed pages that lie below a live block, unless it is asked for them.
void note_heap_freed(std::size_t size_bytes) noexcept;
void note_heap_reused(std::size_t size_bytes) noexcept;
/// Asks for them, if many are free.
void trim_heap() noexcept;

/// The hashes of what a cache has dropped of late. What comes again is in a loop, and is then kept.
class Dropped {
 public:
  void add(std::size_t hash) { hashes_[hash % hashes_.size()] = hash; }
  [[nodiscard]] bool contains(std::size_t hash) const {
    return hashes_[hash % hashes_.size()] == hash;
  }

 private:
  std::array<std::size_t, 1024> hashes_{};
};

}  // namespace ferrule::detail
