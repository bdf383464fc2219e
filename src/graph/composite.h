// Nodes that are defined by a decomposition into other ops, and may have a fast kernel.
#pragma once

#include <cstdint>
#include <span>
#include <variant>

#include "ferrule/array.h"

namespace ferrule::detail {

/// Inputs: x of shape (batch, heads, positions, features), then float32 frequencies if it has any.
struct RopeParameters {
  std::int64_t rotated = 0;
  bool interleaved = false;
  float base = 0;
  float scale = 1;
  std::int64_t offset = 0;
};

/// Inputs: q, k and v of one floating dtype and of shape (batch, heads, positions, features), then
/// a mask if it has one: bool or of their dtype, and broadcasting to (batch, heads, queries, keys).
struct AttentionParameters {
  float scale = 1;
  bool causal = false;
};

using CompositeParameters = std::variant<RopeParameters, AttentionParameters>;

/// Builds the result from other ops. It runs during `eval`, and must not evaluate anything.
using Decomposition = Array (*)(std::span<const Array> inputs,
                                const CompositeParameters& parameters, DeviceId device);

/// The result has the dtype of the first input. `eval` runs the device's fast kernel if it has one
/// for these operands, and otherwise the decomposition.
Array make_composite(const CompositeParameters& parameters, Decomposition decomposition,
                     std::span<const Array> inputs, const Shape& shape, DeviceId device);

}  // namespace ferrule::detail
