#include "kernels/encoder.h"

#include <algorithm>

#include "runtime/device_state.h"

namespace ferrule::detail {

Buffer Encoder::allocate(const Request& request) {
  return device_.state().allocator.allocate(request);
}

void Encoder::allow_batch(int run_length) {
  if (device_.info().backend != Backend::Cuda) return;
  batchable_ = commands_.recording_->launches.size() + 1;
  run_length_ = run_length;
}

void Encoder::fold_into_batch(const Pipeline& batched, int capacity) {
  batcher_.fold(*commands_.recording_, batched, capacity);
  batchable_ = 0;
}

Location Encoder::scratch(std::size_t size_bytes) {
  ++demands.scratch_requests;
  demands.scratch_bytes = std::max(demands.scratch_bytes, size_bytes);
  if (!scratch_ || scratch_.size() < size_bytes) {
    scratch_ = allocate({.size_bytes = size_bytes,
                         .ordering = Ordering::QueueOrdered,
                         .label = {"a kernel's scratch space"}});
  }
  return {&scratch_, 0};
}

}  // namespace ferrule::detail
