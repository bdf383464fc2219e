// The building blocks of a transformer. 16-bit inputs are computed in float32 and rounded once.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>

#include "ferrule/array.h"

namespace ferrule::fast {

/// x @ transpose(weight) + bias.
Array linear(const Array& x, const Array& weight, const std::optional<Array>& bias = {},
             StreamOrDevice where = {});

// The norms work over the last axis; `weight` and `bias` are vectors of its size.

/// x / sqrt(mean(x^2) + eps) * weight.
Array rms_norm(const Array& x, const std::optional<Array>& weight, double eps,
               StreamOrDevice where = {});
/// (x - mean(x)) / sqrt(var(x) + eps) * weight + bias.
Array layer_norm(const Array& x, const std::optional<Array>& weight,
                 const std::optional<Array>& bias, double eps, StreamOrDevice where = {});

/// -log softmax(logits) at the targets, along the last axis, as float32 or float64. A negative
/// target counts from the end, and one out of range gives NaN and no gradient. It is one kernel,
/// and so is its gradient; neither stores widened logits.
Array cross_entropy(const Array& logits, const Array& targets, StreamOrDevice where = {});

// Linear recurrences. q and k are (batch, positions, key heads, features), and v has a multiple of
// those heads. Each head has a state S of shape (features of v, features of k), which starts as
// `state` or as zeros. A `decay` has a number for each head at each position, or one for each
// column of S. They give the output S q at each position, and the last state, in float32 or
// float64. Where the mask, of shape (batch, positions), is false, S stays and the output is 0.

/// At each position S becomes `decay` S, and then S + `rate` (v - S k) k^T.
std::pair<Array, Array> gated_delta_update(const Array& q, const Array& k, const Array& v,
                                           const Array& decay, const Array& rate,
                                           const std::optional<Array>& state = {},
                                           const std::optional<Array>& mask = {},
                                           StreamOrDevice where = {});

/// a and b, in the shape of k.
using LowRank = std::pair<Array, Array>;
/// At each position S becomes `decay` S + v k^T. With `low_rank` it gains S a b^T too, as in
/// RWKV-7.
std::pair<Array, Array> gated_linear_attention(const Array& q, const Array& k, const Array& v,
                                               const Array& decay,
                                               const std::optional<Array>& state = {},
                                               const std::optional<Array>& mask = {},
                                               const std::optional<LowRank>& low_rank = {},
                                               StreamOrDevice where = {});

/// At each position S becomes exp(`step` a) S + `step` x b^T, and gives S c. So x is like v, b like
/// k and c like q. `step` is (batch, positions, heads), and a is (heads) as in Mamba-2, or (heads,
/// features of b) as in Mamba-1.
std::pair<Array, Array> state_space_scan(const Array& x, const Array& step, const Array& a,
                                         const Array& b, const Array& c,
                                         const std::optional<Array>& state = {},
                                         const std::optional<Array>& mask = {},
                                         StreamOrDevice where = {});

/// The position of the first row: an integer, or an array of one for all or for each of the batch.
using RopeOffset = std::variant<std::int64_t, Array>;

/// Rotary position embedding of the first `dims` features of x, whose shape is (batch, ...,
/// positions, features). Pair i turns by position * scale / frequencies[i]; give either those or
/// `base`, which makes them base^(2i / dims). The pairs are neighbours if `traditional`, and
/// otherwise lie dims / 2 apart.
Array rope(const Array& x, std::int64_t dims, bool traditional, std::optional<float> base,
           float scale, const RopeOffset& offset, const std::optional<Array>& frequencies = {},
           StreamOrDevice where = {});

/// Each query sees the keys up to its own, with the last query at the last key.
struct CausalMask {};
/// An array broadcasts to (batch, query heads, queries, keys). If it is bool, true keeps a key;
/// otherwise it is added to the scores.
using AttentionMask = std::variant<std::monostate, CausalMask, Array>;

/// softmax(scale * q k^T + mask) v, for shapes (batch, heads, positions, features). Several query
/// heads may share a head of k and v. `sinks` has a score for each query head that joins the
/// softmax and has no value. A query with no key left gives zeros.
Array scaled_dot_product_attention(const Array& q, const Array& k, const Array& v, float scale,
                                   const AttentionMask& mask = {},
                                   const std::optional<Array>& sinks = {},
                                   StreamOrDevice where = {});

struct AttentionOptions {
  /// A query sees only the keys that are fewer places away than this, with the last query at the
  /// last key. -1 stands for no window.
  std::int64_t window_size = -1;
  /// One kernel runs it even where separate ops would be quicker. It throws if there is none.
  bool force_fused = false;
};
Array scaled_dot_product_attention(const Array& q, const Array& k, const Array& v, float scale,
                                   const AttentionMask& mask, const std::optional<Array>& sinks,
                                   const AttentionOptions& options, StreamOrDevice where);

}  // namespace ferrule::fast
