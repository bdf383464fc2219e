// Making each Composite from its parameters, as transforms need to.
#pragma once

#include <span>
#include <vector>

#include "ferrule/ops/indexing.h"
#include "graph/composite.h"

namespace ferrule::detail {

// On the default device, for inputs of any layout.
Array composite_of(std::span<const Array> inputs, const RopeParameters& parameters);
Array composite_of(std::span<const Array> inputs, const AttentionParameters& parameters);
Array composite_of(std::span<const Array> inputs, const ConvolutionParameters& parameters);
Array composite_of(std::span<const Array> inputs, const FftParameters& parameters);

/// Some queries, and the keys that they can see.
struct AttentionBlock {
  Slice queries;
  Slice keys;
};
/// Few enough queries each that their scores are small.
std::vector<AttentionBlock> attention_blocks(std::span<const Array> inputs,
                                             const AttentionParameters& parameters);
/// The part of an input that a block uses.
Array part_for_block(const Array& input, std::size_t index, const AttentionBlock& block,
                     const AttentionParameters& parameters);
/// From the parts of a block, in the working dtype.
Array attend_to_block(std::span<const Array> parts, const AttentionParameters& parameters);

}  // namespace ferrule::detail
