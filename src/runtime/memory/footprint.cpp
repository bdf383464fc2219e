#include "runtime/memory/footprint.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "base/sizes.h"

namespace ferrule::detail {
namespace {

/// A loop would pay more for getting fewer back again than they are worth.
constexpr std::size_t fewest_bytes_trimmed = 24 * mebibyte;

constinit std::array<FootprintOwner, 3> owners{};
/// Threads may race on it, which only makes it a worse guess.
std::atomic<std::size_t> freed_bytes{0};

std::size_t size_of_part(Footprint part) {
  const FootprintOwner& owner = owners[static_cast<int>(part)];
  return owner.size_bytes != nullptr ? owner.size_bytes() : 0;
}

void trim_beyond(std::size_t size_bytes) noexcept {
  if (freed_bytes.load(std::memory_order_relaxed) < size_bytes) return;
  for (const FootprintOwner& owner : owners) {
    if (owner.free_spares != nullptr) owner.free_spares();
  }
  freed_bytes.store(0, std::memory_order_relaxed);
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace

bool set_owner(Footprint part, FootprintOwner owner) noexcept {
  owners[static_cast<int>(part)] = owner;
  return true;
}

void report_footprint(MemoryStats& stats) {
  stats.graphs = size_of_part(Footprint::Graphs);
  stats.plans = size_of_part(Footprint::Plans);
  stats.executables = size_of_part(Footprint::Executables);
}

void clear_footprint() {
  for (const FootprintOwner& owner : owners) {
    if (owner.clear != nullptr) owner.clear();
  }
  trim_beyond(bytes_kept_by_clearing);
}

void note_heap_freed(std::size_t size_bytes) noexcept {
  freed_bytes.store(freed_bytes.load(std::memory_order_relaxed) + size_bytes,
                    std::memory_order_relaxed);
}

void note_heap_reused(std::size_t size_bytes) noexcept {
  const std::size_t before = freed_bytes.load(std::memory_order_relaxed);
  freed_bytes.store(before - std::min(before, size_bytes), std::memory_order_relaxed);
}

void trim_heap() noexcept { trim_beyond(fewest_bytes_trimmed); }

}  // namespace ferrule::detail
