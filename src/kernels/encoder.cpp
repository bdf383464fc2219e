#include "kernels/encoder.h"

#include "runtime/device_state.h"

namespace ferrule::detail {

Location Encoder::scratch(std::size_t size_bytes) {
  if (!scratch_ || scratch_.size() < size_bytes) {
    scratch_ = device_.state().allocator.allocate({.size_bytes = size_bytes,
                                                   .ordering = Ordering::QueueOrdered,
                                                   .label = {"a kernel's scratch space"}});
  }
  return {&scratch_, 0};
}

}  // namespace ferrule::detail
