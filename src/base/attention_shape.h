// The sizes of an attention, and the layout of its gradients.
#pragma once

#include <compare>
#include <cstdint>

#include "base/sizes.h"
#include "ferrule/dtype.h"

namespace ferrule::detail {

/// Of the keys and values that the kernels take. Latent attention needs so many.
inline constexpr std::int64_t max_head_size = 256;

enum class MaskKind : std::uint8_t {
  None,
  Causal,    ///< The last query sees the last key.
  Boolean,   ///< True keeps.
  Additive,  ///< Of the attention's dtype.
};

struct AttentionShape {
  Dtype dtype = Dtype::Float32;
  MaskKind mask = MaskKind::None;
  std::int64_t batch = 0;
  std::int64_t query_heads = 0;
  std::int64_t key_heads = 0;  ///< Query head h uses key head h / (query_heads / key_heads).
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t key_size = 0;
  std::int64_t value_size = 0;
  bool has_sinks = false;

  auto operator<=>(const AttentionShape&) const = default;

  [[nodiscard]] bool has_mask_array() const {
    return mask == MaskKind::Boolean || mask == MaskKind::Additive;
  }
  [[nodiscard]] std::int64_t rows() const { return batch * query_heads * queries; }
  /// Of a query and a key that it is not kept from by a causal mask.
  [[nodiscard]] std::int64_t pairs() const {
    const std::int64_t seeing = queries < keys ? queries : keys;
    return batch * query_heads *
           (mask == MaskKind::Causal ? seeing * keys - seeing * (seeing - 1) / 2 : queries * keys);
  }
};

/// Where the gradients of one item of the batch lie in its row. Those of q, k and v are (positions,
/// heads, features), as the projections that made them will want. With as many queries as keys they
/// are *interleaved*: the three of a position lie side by side, as one projection would give them.
/// For sinks there follow (heads, queries) terms to be summed over the queries, and then zeros.
struct PackedGradients {
  struct Part {
    std::int64_t first;
    std::int64_t position_step;
  };

  explicit PackedGradients(const AttentionShape& shape)
      : is_interleaved(shape.queries == shape.keys),
        q{0, shape.query_heads * shape.key_size},
        k{shape.queries * q.position_step, shape.key_heads * shape.key_size},
        v{k.first + shape.keys * k.position_step, shape.key_heads * shape.value_size},
        sinks(v.first + shape.keys * v.position_step),
        size(sinks + (shape.has_sinks ? round_up(shape.query_heads * shape.queries, 8) : 0)) {
    if (!is_interleaved) return;
    k.first = q.position_step;
    v.first = k.first + k.position_step;
    q.position_step = k.position_step = v.position_step += v.first;
  }

  bool is_interleaved;
  Part q;
  Part k;
  Part v;
  std::int64_t sinks;
  std::int64_t size;
};

}  // namespace ferrule::detail
