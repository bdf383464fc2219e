// Keeping the host's buffers resident, up to a limit.
#pragma once

#include <cstddef>

#include "runtime/driver.h"
#include "runtime/memory/allocation.h"

namespace ferrule::detail {

/// One device's wired limit. The host's allocator guards it.
struct Wiring {
  explicit Wiring(Driver& locker) : driver(locker) {}

  /// Does nothing if the buffer is wired already, does not fit, or the system refuses.
  void try_wire(Allocation& allocation) {
    if (!allocation.may_wire || allocation.wiring != nullptr) return;
    if (allocation.shares_pages && !driver.info().has_unified_memory) return;
    if (wired + allocation.counted > limit) return;
    if (!driver.lock_host(start_of(allocation), allocation.counted, allocation.access)) return;
    allocation.wiring = this;
    wired += allocation.counted;
    if (allocation.kind == Allocation::Kind::Mapping) wired_mapped += allocation.counted;
  }

  void unwire(Allocation& allocation) noexcept {
    driver.unlock_host(start_of(allocation), allocation.counted);
    allocation.wiring = nullptr;
    wired -= allocation.counted;
    if (allocation.kind == Allocation::Kind::Mapping) wired_mapped -= allocation.counted;
  }

  void report(MemoryStats& stats) const {
    stats.wired_limit = limit;
    stats.wired = wired;
    stats.wired_mapped = wired_mapped;
  }

  Driver& driver;
  std::size_t limit = 0;
  std::size_t wired = 0;
  std::size_t wired_mapped = 0;

 private:
  static void* start_of(const Allocation& allocation) {
    return reinterpret_cast<void*>(allocation.pages);
  }
};

}  // namespace ferrule::detail
