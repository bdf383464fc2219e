// What ops may know of the device that they are made for: one row for each back end.
#pragma once

#include <cstdint>

#include "ferrule/device_id.h"
#include "ferrule/metal.h"

namespace ferrule::detail {

struct DeviceTraits {
  bool has_float64;
  /// Whether float32 is summed in float64 about as fast as memory gives it.
  bool sums_in_float64;
  bool has_64_bit_atomics;
  /// Whether neighbouring elements go to threads that run in step. Then indices cost next to
  /// nothing to compute, and neighbours that update one address wait for each other.
  bool is_simt;
  /// Whether a kernel for attention's gradient may want what the forward pass found.
  bool reuses_logsumexp;
  /// Whether written-out attention does well to be differentiated as one node.
  bool has_attention_gradient;
  /// A block of attention's decomposition has about so many scores, and a multiple of so many
  /// queries. Fewer make poor GEMMs.
  std::int64_t attention_block_scores;
  std::int64_t attention_block_queries;
};

/// It does not open a CUDA device, as a graph may be built before one is needed.
inline const DeviceTraits& traits_of(DeviceId device) {
  static constexpr DeviceTraits of_cpu{true, true, true, false, false, true, 1 << 18, 64};
  static constexpr DeviceTraits of_cuda{true, false, true, true, true, true, 1 << 24, 128};
  static constexpr DeviceTraits of_metal{false, false, false, true, true, false, 1 << 24, 128};
  if (device.type == DeviceType::Cpu) return of_cpu;
  return ferrule::metal::is_available() ? of_metal : of_cuda;
}

}  // namespace ferrule::detail
