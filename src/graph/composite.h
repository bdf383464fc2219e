// Nodes that are defined by a decomposition into other ops, and may have a fast kernel.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "base/convolution_shape.h"
#include "base/fourier.h"
#include "base/quantized_matmul_shape.h"
#include "base/score_steps.h"
#include "base/sizes.h"
#include "ferrule/array.h"

namespace ferrule::detail {

/// Inputs: x of shape (batch, heads, positions, features), then float32 frequencies if it has any,
/// and last any offsets: int32 or int64, and one for all or one for each item of the batch.
struct RopeParameters {
  static constexpr std::string_view name = "rope";

  std::int64_t rotated = 0;
  bool interleaved = false;
  float base = 0;
  float scale = 1;
  bool has_offsets = false;
  std::int64_t offset = 0;

  [[nodiscard]] bool has_frequencies(std::size_t inputs) const { return inputs > 1U + has_offsets; }
};

/// Inputs: q, k and v of one floating dtype and of shape (batch, heads, positions, features). Then
/// the score arrays, which are bool, of that dtype or of the working one. They have the axes
/// (batch, heads, queries, keys), to which the last three broadcast, while the first repeats as
/// often as the batch needs. Then any sinks, of shape (heads, 1, 1) and in the working dtype. The
/// result is (batch, queries, heads, features), as the projection that follows will want.
struct AttentionParameters : ScoreFunction {
  static constexpr std::string_view name = "scaled_dot_product_attention";

  /// Unless it is 0, k and v are affine codes, and the last inputs are the scales and the biases of
  /// k and then of v. Only a rewrite makes such a node, and no transform meets it.
  std::int32_t bits = 0;
  std::int32_t group_size = 0;

  bool operator==(const AttentionParameters&) const = default;

  /// Where the sinks are, if there are any.
  [[nodiscard]] std::size_t end_of_arrays() const { return 3U + steps.array_count(); }
  [[nodiscard]] bool is_score_array(std::size_t input) const {
    return input >= 3 && input < end_of_arrays();
  }
  [[nodiscard]] std::size_t input_count() const {
    return end_of_arrays() + has_sinks + (bits != 0 ? 4 : 0);
  }
};

// Note [Attention's logsumexp]
// A kernel for the gradient may need the attention's result, and the logarithm of each query's sum
// of weights. That *logsumexp* is a node of its own, which the planner moves up to the
// attention so that one launch gives both. The gradient has the two as *spare* inputs: where the
// device has no use for them it becomes one without, and they are neither computed nor kept.

/// Inputs: those of an attention, and its result, which only leads the planner to it. The result is
/// (batch, heads, queries, terms), in float32.
struct AttentionLogsumexpParameters : AttentionParameters {
  static constexpr std::string_view name = "attention_logsumexp";

  /// 1 or 2. Two are the largest score and the rest, which would be lost beside a mask's -1e9.
  std::int32_t terms = 1;
};

/// Inputs: those of the attention, the cotangent as (batch, heads, queries, features), and perhaps
/// the attention's result and logsumexp. The result has a row for each item of the batch, laid out
/// as `PackedGradients` says.
struct AttentionGradientParameters : AttentionParameters {
  static constexpr std::string_view name = "attention_gradient";
};

/// The gradient of the score array that one step adds, from the same inputs. The result has that
/// array's dtype and first axis, and all the heads, queries and keys.
struct AttentionBiasGradientParameters : AttentionParameters {
  static constexpr std::string_view name = "attention_bias_gradient";

  std::int32_t step = 0;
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
  bool across_groups = false;  ///< The weights then have k rows of n.

  [[nodiscard]] std::int64_t columns(const Array& weights) const {
    if (!across_groups) return weights.shape(-2);
    return format.has_scales() ? weights.shape(-1) * 32 / format.bits : weights.shape(-1);
  }
};

inline QuantizedMatmulShape quantized_matmul_shape(std::span<const Array> inputs,
                                                   const QuantizedMatmulParameters& parameters) {
  QuantizedMatmulShape shape{.dtype = inputs[0].dtype(),
                             .format = parameters.format,
                             .has_indices = parameters.has_indices,
                             .m = inputs[0].shape(-2),
                             .n = parameters.columns(inputs[1]),
                             .k = inputs[0].shape(-1),
                             .across_groups = parameters.across_groups};
  if (!shape.has_indices) {
    for (int axis = 0; axis < inputs[0].ndim() - 2; ++axis) shape.m *= inputs[0].shape()[axis];
    return shape;
  }
  shape.pairs = inputs.back().size();
  shape.lefts = inputs[0].shape(0);
  shape.rights = inputs[1].shape(0);
  return shape;
}

/// A matmul by a stack of quantized matrices, as a quantized KV cache is. It has no kernel, and
/// keeps the op in one piece for the rule that finds attention. Inputs: x, and the affine codes,
/// scales and biases, whose leading axes broadcast with those of x.
struct StackedQuantizedMatmulParameters {
  static constexpr std::string_view name = "quantized_matmul";

  QuantizedFormat format;
  bool is_transposed = false;  ///< The groups lie along the summed axis.
};

enum class RecurrenceRule : std::uint8_t;
enum class RecurrenceGate : std::uint8_t;
enum class RecurrencePart : std::uint8_t;

/// Inputs: the operands, each with four axes, and then those of its part. See Note [Recurrences].
struct RecurrenceParameters {
  static constexpr std::string_view name = "recurrence";

  RecurrenceRule rule{};
  RecurrenceGate gate{};
  RecurrencePart part{};

  bool operator==(const RecurrenceParameters&) const = default;
};

/// Matmuls that sum over only a part of their depth. Inputs: a of shape (count, m, k), b of shape
/// (count, k, n), and a dense mask.
struct MaskedMatmulParameters {
  static constexpr std::string_view name = "masked_matmul";

  /// With 0 the mask has a start and a stop for each matmul, as int64, which are clamped to the
  /// depth. Otherwise it is bool, and says which blocks of (count, m, n, k) are kept.
  std::int32_t block_size = 0;
};

using CompositeParameters =
    std::variant<RopeParameters, AttentionParameters, ConvolutionParameters, FftParameters,
                 AttentionGradientParameters, QuantizedMatmulParameters,
                 AttentionLogsumexpParameters, LinalgParameters, SelectionParameters,
                 AttentionBiasGradientParameters, StackedQuantizedMatmulParameters,
                 RecurrenceParameters, MaskedMatmulParameters>;

/// Null unless they are of attention, its logsumexp or its gradients.
inline const AttentionParameters* attention_in(const CompositeParameters& parameters) {
  if (const auto* forward = std::get_if<AttentionParameters>(&parameters)) return forward;
  if (const auto* gradient = std::get_if<AttentionGradientParameters>(&parameters)) return gradient;
  if (const auto* bias = std::get_if<AttentionBiasGradientParameters>(&parameters)) return bias;
  return std::get_if<AttentionLogsumexpParameters>(&parameters);
}

inline bool is_attention_gradient(const CompositeParameters& parameters) {
  return std::holds_alternative<AttentionGradientParameters>(parameters) ||
         std::holds_alternative<AttentionBiasGradientParameters>(parameters);
}

/// How many of the inputs come before any spare ones.
inline std::size_t needed_inputs(const CompositeParameters& parameters, std::size_t count) {
  return is_attention_gradient(parameters) ? attention_in(parameters)->input_count() + 1 : count;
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
