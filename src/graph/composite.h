// Nodes that are defined by a decomposition into other ops, and may have a fast kernel.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "base/attention_shape.h"
#include "base/convolution_shape.h"
#include "base/fourier.h"
#include "base/quantized_matmul_shape.h"
#include "ferrule/array.h"

namespace ferrule::detail {

/// Inputs: x of shape (batch, heads, positions, features), then float32 frequencies if it has any.
struct RopeParameters {
  static constexpr std::string_view name = "rope";

  std::int64_t rotated = 0;
  bool interleaved = false;
  float base = 0;
  float scale = 1;
  std::int64_t offset = 0;
};

/// Inputs: q, k and v of one floating dtype and of shape (batch, heads, positions, features), then
/// a mask if it has one: bool or of their dtype, and broadcasting to (batch, heads, queries, keys).
/// Last come any sinks, of shape (heads, 1, 1) and in the working dtype. The result is (batch,
/// queries, heads, features), as the projection that follows will want.
struct AttentionParameters {
  static constexpr std::string_view name = "scaled_dot_product_attention";

  float scale = 1;
  bool causal = false;
  bool has_mask = false;
  bool has_sinks = false;

  bool operator==(const AttentionParameters&) const = default;

  [[nodiscard]] std::size_t input_count() const { return 3U + has_mask + has_sinks; }
};

/// From the inputs of attention, its logsumexp or its gradient.
inline AttentionShape attention_shape(std::span<const Array> inputs,
                                      const AttentionParameters& parameters) {
  const Shape& q = inputs[0].shape();
  const Shape& v = inputs[2].shape();
  MaskKind mask = parameters.causal ? MaskKind::Causal : MaskKind::None;
  if (parameters.has_mask)
    mask = inputs[3].dtype() == Dtype::Bool ? MaskKind::Boolean : MaskKind::Additive;
  return {inputs[0].dtype(), mask, q[0], q[1], v[1], q[2], v[2], q[3], v[3], parameters.has_sinks};
}

// Note [Attention's logsumexp]
// A kernel for the gradient may need the attention's result, and the logarithm of each query's sum
// of weights. That *logsumexp* is a node of its own, which the planner moves up to the
// attention so that one launch gives both. The gradient has the two as *spare* inputs: where the
// device has no use for them it becomes one without, and they are neither computed nor kept.

/// Inputs: q, k and v of an attention with no mask array and no sinks, and its result, which only
/// leads the planner to it. The result is (batch, heads, queries, 1), in float32.
struct AttentionLogsumexpParameters : AttentionParameters {
  static constexpr std::string_view name = "attention_logsumexp";
};

/// Inputs: those of the attention, the cotangent as (batch, heads, queries, features), and perhaps
/// the attention's result and logsumexp. The result has a row for each item of the batch, laid out
/// as `PackedGradients` says.
struct AttentionGradientParameters : AttentionParameters {
  static constexpr std::string_view name = "attention_gradient";
};

/// Inputs: the two that its `ConvolutionPass` names, both with three spatial axes, dense and
/// aligned.
struct ConvolutionParameters {
  static constexpr std::string_view name = "convolution";

  ConvolutionShape shape;
};

/// One input of any strides, and of shape (outer, lengths..., inner), where `outer` may be two
/// axes. Zeros follow it along the last of the transformed axes, if it is shorter there.
struct FftParameters {
  static constexpr std::string_view name = "fft";

  FftShape shape;
  float scale = 1;  ///< Of the result.
};

enum class LinalgRoutine : std::uint8_t;

/// Inputs: matrices of shape (count, rows, columns), then any right-hand sides. The result has a
/// row for each problem, laid out as `LinalgShape::parts` says. A matrix that has no result is a
/// fault: see Note [Index checks].
struct LinalgParameters {
  LinalgRoutine routine{};
  std::string_view name = "linalg";  ///< Of the op that the user called. Static text.
};

enum class SelectionKind : std::uint8_t;

/// One contiguous input of two axes or more. The result has uint32 indices along the last.
struct SelectionParameters {
  static constexpr std::string_view name = "partition";

  SelectionKind kind{};
  std::int64_t kth = 0;
};

/// Inputs, all contiguous: x of shape (..., m, k); the n rows of the weights, and their scales and
/// biases if they have any. With indices each of those is a matrix with one more axis in front, and
/// two vectors of uint32 follow, which pick along those axes and are clamped to them.
struct QuantizedMatmulParameters {
  static constexpr std::string_view name = "quantized_matmul";

  QuantizedFormat format;
  bool has_indices = false;
};

inline QuantizedMatmulShape quantized_matmul_shape(std::span<const Array> inputs,
                                                   const QuantizedMatmulParameters& parameters) {
  QuantizedMatmulShape shape{.dtype = inputs[0].dtype(),
                             .format = parameters.format,
                             .has_indices = parameters.has_indices,
                             .m = inputs[0].shape(-2),
                             .n = inputs[1].shape(-2),
                             .k = inputs[0].shape(-1)};
  if (!shape.has_indices) {
    for (int axis = 0; axis < inputs[0].ndim() - 2; ++axis) shape.m *= inputs[0].shape()[axis];
    return shape;
  }
  shape.pairs = inputs.back().size();
  shape.lefts = inputs[0].shape(0);
  shape.rights = inputs[1].shape(0);
  return shape;
}

using CompositeParameters =
    std::variant<RopeParameters, AttentionParameters, ConvolutionParameters, FftParameters,
                 AttentionGradientParameters, QuantizedMatmulParameters,
                 AttentionLogsumexpParameters, LinalgParameters, SelectionParameters>;

/// Null unless they are of attention, its logsumexp or its gradient.
inline const AttentionParameters* attention_in(const CompositeParameters& parameters) {
  if (const auto* forward = std::get_if<AttentionParameters>(&parameters)) return forward;
  if (const auto* gradient = std::get_if<AttentionGradientParameters>(&parameters)) return gradient;
  return std::get_if<AttentionLogsumexpParameters>(&parameters);
}

/// How many of the inputs come before any spare ones.
inline std::size_t needed_inputs(const CompositeParameters& parameters, std::size_t count) {
  const auto* gradient = std::get_if<AttentionGradientParameters>(&parameters);
  return gradient != nullptr ? gradient->input_count() + 1 : count;
}

/// Builds the result from other ops. It runs during `eval`, and must not evaluate anything.
using Decomposition = Array (*)(std::span<const Array> inputs,
                                const CompositeParameters& parameters, DeviceId device);

/// The result has by default the dtype of the first input. `eval` runs the device's fast kernel if
/// it has one for these operands, and otherwise the decomposition.
Array make_composite(const CompositeParameters& parameters, Decomposition decomposition,
                     std::span<const Array> inputs, const Shape& shape, DeviceId device,
                     std::optional<Dtype> dtype = {});

}  // namespace ferrule::detail
