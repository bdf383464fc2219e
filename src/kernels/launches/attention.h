// The launch of attention or its gradients.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/attention_shape.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// Strides over (batch, heads, positions, features), of which the last is 1. Those of a score array
/// are any, over (batch, query_heads, queries, keys).
struct AttentionLayout {
  using Steps = std::array<std::int64_t, 4>;

  Steps q{};
  Steps k{};
  Steps v{};
  std::array<Steps, most_score_arrays> arrays{};
  std::array<Steps, 4> scales{};  ///< See `AttentionLaunch::scales`.
  /// With it, the kernel gives the gradients.
  std::optional<Steps> cotangent = {};
  /// With this too, it gives only the gradient of the score array that this step adds.
  std::optional<int> bias_step = {};
  /// Whether every row of q, k, v and the cotangent is known to start at a multiple of 16 bytes,
  /// and any result and logsumexp that it reads to be dense and to start so.
  bool is_aligned = false;
  /// Of the logsumexp that it writes forwards and reads backwards; 0 if there is none. See Note
  /// [Attention's logsumexp].
  int logsumexp_terms = 0;

  auto operator<=>(const AttentionLayout&) const = default;

  /// Whether it asks for the attention's result and no more.
  [[nodiscard]] bool is_plain() const { return !cotangent && logsumexp_terms == 0; }
};

/// softmax(scores) v for float32, float16 or bfloat16, summed in float32. A sink is one more score
/// of each row, whose value is zero.
struct AttentionLaunch {
  AttentionShape shape;
  AttentionLayout layout;
  Location q;
  Location k;
  Location v;
  /// (batch, queries, query_heads, value_size), or as `PackedGradients` says, or for a bias (its
  /// items, query_heads, queries, keys). It has no buffer if only the logsumexp is wanted.
  Location out;
  std::array<Location, most_score_arrays> arrays = {};
  Location sinks = {};  ///< A float32 for each query head.
  /// For codes: the scales and the biases of k, and then those of v.
  std::array<Location, 4> scales = {};
  Location cotangent = {};
  Location result = {};  ///< Of the forward pass, for gradients that have its logsumexp.
  Location logsumexp = {};

  [[nodiscard]] Work work() const {
    const std::uint64_t features = shape.key_size + shape.value_size;
    const std::uint64_t rows = shape.rows() + shape.key_rows();
    return {(layout.cotangent ? 2 : 1) * rows * features * size_of(shape.dtype),
            (layout.cotangent && !layout.bias_step ? 5 : 2) * features * shape.pairs()};
  }
};

}  // namespace ferrule::detail
