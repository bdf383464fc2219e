// The sizes of an attention, and the layout of its gradients.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>

#include "base/score_steps.h"
#include "base/sizes.h"
#include "ferrule/dtype.h"

namespace ferrule::detail {

/// Of the keys and values that the kernels take. Latent attention needs so many.
inline constexpr std::int64_t max_head_size = 576;

// Note [Skipping blocks]
// A block of scores is skipped only where that changes nothing. Its *ceiling* bounds them all: it
// comes of taking a bound on q k^T through the steps, with the extremes that each score array has
// in the block. It is NaN if a score may be. A block whose ceiling is below `hidden_score` is
// skipped at first, and is visited after all if some row's largest score then turns out less than
// `negligible_gap` above it, as when a mask of -1e9 hides the whole row. Literal attention skips
// nothing unless every value is finite. The *survey* is the pass that finds these bounds.

inline constexpr float hidden_score = -5000;
inline constexpr float negligible_gap = 104;  ///< In float32, exp of minus this is 0.

struct AttentionShape {
  struct ScoreArray {
    Dtype dtype = Dtype::Bool;
    std::int64_t items = 1;  ///< After so many it repeats along the batch.

    auto operator<=>(const ScoreArray&) const = default;
  };

  Dtype dtype = Dtype::Float32;
  std::int64_t batch = 0;
  std::int64_t query_heads = 0;
  std::int64_t key_heads = 0;  ///< Query head h uses key head h / sharing().
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t key_size = 0;
  std::int64_t value_size = 0;
  ScoreFunction score = {};
  std::array<ScoreArray, most_score_arrays> arrays = {};
  int bits = 0;  ///< Unless it is 0, k and v are affine codes in words of 32 bits.
  int group_size = 0;

  auto operator<=>(const AttentionShape&) const = default;

  [[nodiscard]] std::int64_t sharing() const { return query_heads / key_heads; }
  [[nodiscard]] std::int64_t rows() const { return batch * query_heads * queries; }
  [[nodiscard]] std::int64_t key_rows() const { return batch * key_heads * keys; }
  [[nodiscard]] std::int64_t head_size() const { return std::max(key_size, value_size); }
  /// How many keys before its own, and after it, are within a query's reach.
  [[nodiscard]] std::int64_t behind() const {
    return std::min(score.window != 0 ? score.window - 1 : INT64_MAX, queries + keys);
  }
  [[nodiscard]] std::int64_t ahead() const { return score.causal ? 0 : behind(); }
  /// About how many keys are within the reach of any query.
  [[nodiscard]] std::int64_t reach() const { return std::min(keys, behind() + queries); }
  /// About how many there are of a query and a key within its reach.
  [[nodiscard]] std::int64_t pairs() const {
    const std::int64_t seeing = std::min(queries, keys);
    const std::int64_t all =
        score.causal ? seeing * keys - seeing * (seeing - 1) / 2 : queries * keys;
    return batch * query_heads * std::min(all, queries * (behind() + 1 + ahead()));
  }

  [[nodiscard]] const ScoreArray& array_of(int step) const {
    return arrays[score.steps.arrays_before(step)];
  }
  /// Whether any score array is added.
  [[nodiscard]] bool has_bias() const {
    return std::ranges::any_of(arrays, [](const ScoreArray& a) { return a.dtype != Dtype::Bool; });
  }
  /// Whether a pass over q, k and v costs little beside what skipping may save.
  [[nodiscard]] bool repays_survey() const { return queries >= 128 && keys >= 256 && bits == 0; }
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
        size(sinks + (shape.score.has_sinks ? round_up(shape.query_heads * shape.queries, 8) : 0)) {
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
