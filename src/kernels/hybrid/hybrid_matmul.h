// A discrete GPU's matmuls of a few rows with weights that stay on the host.
//
// The CPU multiplies by a share of the weights, while the GPU reads the rest over the link. The
// shares follow the rates that have been seen, so that both end together. The weights are given as
// the GPU's views of page-locked memory. `scratch` is as for an `Exchange`.
#pragma once

#include <array>

#include "kernels/hybrid/hot_experts.h"
#include "kernels/launches/matmul.h"
#include "kernels/launches/quantized_matmul.h"

namespace ferrule::detail {

/// The weights are one matrix, a or b, and the other operand has no negative stride.
void hybrid_matmul(Encoder& encoder, const MatmulLaunch& launch, Buffer& scratch);
/// With no indices.
void hybrid_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch, Buffer& scratch);

/// Where the weights, scales and biases of that many experts start in one buffer, and where it
/// ends.
std::array<std::size_t, 4> slot_offsets(const QuantizedMatmulShape& shape, std::size_t count);

/// See Note [Hot experts].
struct ExpertSlots {
  std::shared_ptr<HotExperts> experts;
  HotExperts::Slots slots = {};
  Buffer buffer = {};  ///< Unless there are no slots.
};

void hybrid_gather_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch,
                          const ExpertSlots& cache, Buffer& scratch);

}  // namespace ferrule::detail
