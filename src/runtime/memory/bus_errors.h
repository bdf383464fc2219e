// Surviving a mapped file that is cut short, or cannot be read, while work reads it.
//
// Note [Bus errors]
// The system ends a process that touches such a page with SIGBUS. For a guarded mapping, a handler
// puts zeros there and notes the fault. Work that has read a mapping is checked when it ends, and
// fails if its file has changed or has faulted, so those zeros reach no result.
#pragma once

#include <cstddef>

namespace ferrule::detail {

class BusErrorGuard {
 public:
  BusErrorGuard(const void* pages, std::size_t size_bytes);
  BusErrorGuard(const BusErrorGuard&) = delete;
  BusErrorGuard& operator=(const BusErrorGuard&) = delete;
  ~BusErrorGuard();

  [[nodiscard]] bool has_faulted() const;

  struct Range;

 private:
  Range& range_;
};

}  // namespace ferrule::detail
