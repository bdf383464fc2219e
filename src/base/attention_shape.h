// The sizes of an attention, and the layout of its gradients.
#pragma once

#include <compare>
#include <cstdint>

#include "base/sizes.h"
#include "ferrule/dtype.h"

namespace ferrule::detail {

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

/// Where the gradients of one item of the batch lie in its row. That of q comes first. Those of q,
/// k and v are (positions, heads, features), as the projections that made them will want. For
/// sinks there are (heads, queries) terms to be summed over the queries, and then zeros.
struct PackedGradients {
  explicit PackedGradients(const AttentionShape& shape)
      : k(shape.queries * shape.query_heads * shape.key_size),
        v(k + shape.keys * shape.key_heads * shape.key_size),
        sinks(v + shape.keys * shape.key_heads * shape.value_size),
        size(sinks + (shape.has_sinks ? round_up(shape.query_heads * shape.queries, 8) : 0)) {}

  std::int64_t k;
  std::int64_t v;
  std::int64_t sinks;
  std::int64_t size;
};

}  // namespace ferrule::detail
