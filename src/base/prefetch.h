// Asking for objects that a loop is about to need, so that their cache misses overlap.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/sizes.h"

namespace ferrule::detail {

/// Its first bytes, or all. It may be null, or gone.
template <typename T>
void prefetch_object(const T* object, std::size_t size_bytes = sizeof(T)) {
  const auto start = reinterpret_cast<std::uintptr_t>(object);
  for (std::uintptr_t at = round_down(start, line_bytes); at < start + size_bytes; at += line_bytes)
    __builtin_prefetch(reinterpret_cast<const void*>(at));
}

/// For a line that another core may have read last.
inline void prefetch_for_writing(std::uintptr_t address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));  // The built-in needs a flag to be this.
#else
  __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
#endif
}

}  // namespace ferrule::detail
