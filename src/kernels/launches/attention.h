// The launch of attention or its gradient.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/attention_shape.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// Strides over (batch, heads, positions, features), of which the last is 1. Those of the mask are
/// any, over (batch, query_heads, queries, keys).
struct AttentionLayout {
  using Steps = std::array<std::int64_t, 4>;

  Steps q{};
  Steps k{};
  Steps v{};
  Steps mask{};
  /// With it, the kernel gives the gradients.
  std::optional<Steps> cotangent = {};
  /// Whether every row of q, k, v and the cotangent is known to start at a multiple of 16 bytes,
  /// and any result and logsumexp that it reads to be dense and to start so.
  bool is_aligned = false;
  /// Forwards it writes it, and backwards it reads it. See Note [Attention's logsumexp].
  bool has_logsumexp = false;

  auto operator<=>(const AttentionLayout&) const = default;

  /// Whether it asks for the attention's result and no more.
  [[nodiscard]] bool is_plain() const { return !cotangent && !has_logsumexp; }
};

/// softmax(scale * q k^T + mask) v for float32, float16 or bfloat16, summed in float32. A row with
/// no key left gives zeros. A sink is one more score of each row, whose value is zero.
struct AttentionLaunch {
  AttentionShape shape;
  AttentionLayout layout;
  float scale = 1;
  Location q;
  Location k;
  Location v;
  Location mask;
  /// (batch, queries, query_heads, value_size), or as `PackedGradients` says. It has no buffer if
  /// only the logsumexp is wanted.
  Location out;
  Location sinks = {};  ///< A float32 for each query head.
  Location cotangent = {};
  Location result = {};  ///< Of the forward pass, for gradients that have its logsumexp.
  Location logsumexp = {};

  [[nodiscard]] Work work() const {
    const std::uint64_t features = shape.key_size + shape.value_size;
    const std::uint64_t rows = shape.rows() + shape.batch * shape.key_heads * shape.keys;
    return {(layout.cotangent ? 2 : 1) * rows * features * size_of(shape.dtype),
            (layout.cotangent ? 5 : 2) * features * shape.pairs()};
  }
};

}  // namespace ferrule::detail
