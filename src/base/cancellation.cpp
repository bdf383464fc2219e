#include "base/cancellation.h"

#include "ferrule/error.h"

namespace ferrule::detail {

Cancellation*& current_cancellation() noexcept {
  constinit thread_local Cancellation* current = nullptr;
  return current;
}

void cancellation_point() {
  const Cancellation* cancellation = current_cancellation();
  if (cancellation == nullptr || !cancellation->is_requested.load(std::memory_order_relaxed))
    return;
  throw Error(
      "the array has no value: work that it needs was interrupted, and then cancelled so that "
      "other "
      "work could run. Make the array again.");
}

}  // namespace ferrule::detail
