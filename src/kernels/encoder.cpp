#include "kernels/encoder.h"

#include "runtime/device_state.h"

namespace ferrule::detail {

Buffer Encoder::allocate(const Request& request) {
  return device_.state().allocator.allocate(request);
}

Location Encoder::scratch(std::size_t size_bytes) {
  if (!scratch_ || scratch_.size() < size_bytes) {
    scratch_ = allocate({.size_bytes = size_bytes,
                         .ordering = Ordering::QueueOrdered,
                         .label = {"a kernel's scratch space"}});
  }
  return {&scratch_, 0};
}

}  // namespace ferrule::detail
