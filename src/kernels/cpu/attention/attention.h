// FlashAttention, for prefill and for decode, and its backward pass. The softmax is online: none
// holds more than one block of scores.
//
// The query heads that share a key head are taken together, so keys and values are read once for
// all of them. A *column* is one query of one such head; a *group* is a batch item's key head.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cpu/simd/dispatch.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/attention.h"

namespace ferrule::detail::cpu {

/// Up to this many columns, a group is attended to with dot products along the features.
inline constexpr std::int64_t most_decode_columns = 8;
/// Otherwise each lane has a column, and a task takes up to this many.
inline constexpr std::int64_t block_columns = 64;

struct AttentionPlan {
  AttentionShape shape;
  AttentionLayout layout;
  /// For decode, a group's keys from the first that is in reach are split into parts of this many,
  /// to give more tasks.
  std::int64_t part_keys;

  [[nodiscard]] std::int64_t columns() const { return shape.queries * shape.sharing(); }
  [[nodiscard]] std::int64_t groups() const { return shape.batch * shape.key_heads; }
  [[nodiscard]] std::int64_t first_key() const {
    return std::max<std::int64_t>(shape.keys - shape.queries - shape.behind(), 0);
  }
  [[nodiscard]] std::int64_t parts() const { return ceil_div(shape.keys - first_key(), part_keys); }
  /// A part leaves, for each column, a weighted sum of values, its largest score and its weight.
  [[nodiscard]] std::int64_t partial_floats() const {
    return (shape.value_size + 15) / 16 * 16 + 16;
  }
};

struct AttentionJob {
  const AttentionPlan& plan;
  const std::byte* q;
  const std::byte* k;
  const std::byte* v;
  std::byte* out;
  std::array<const std::byte*, most_score_arrays> arrays = {};
  const float* sinks = nullptr;  ///< Null if there are none.
  std::array<const std::byte*, 4> scales = {};
  const std::byte* cotangent = nullptr;
  // What the survey finds.
  bool may_skip = false;
  float largest_product = 0;  ///< Times the scale; NaN if it is unknown.
};

struct KeyRange {
  std::int64_t first;
  std::int64_t count;

  [[nodiscard]] std::int64_t end() const { return first + count; }
};

/// Where one column is in each array, in elements, and which keys are within its reach.
struct Column {
  std::int64_t q;
  std::array<std::int64_t, most_score_arrays> arrays;
  std::int64_t out;  ///< For gradients, that of q.
  std::int64_t cotangent;
  std::int64_t head;
  std::int64_t first_key;
  std::int64_t end_key;
};
Column locate_column(const AttentionPlan& plan, std::int64_t group, std::int64_t column);

/// Where the derivatives of the scores go, if they are wanted, by what they were before a step.
struct Slopes {
  float* data = nullptr;
  int first_step = 0;
};
/// The scores and the slopes have a row of `block_columns` for each key.
extern Dispatched<void(const AttentionJob& job, std::span<const Column> columns, KeyRange keys,
                       float* scores, Slopes slopes)>
    take_steps_in_block;
/// The scores lie side by side, and are padded to whole vectors.
extern Dispatched<void(const AttentionJob& job, Column column, KeyRange keys, float* scores)>
    take_steps_in_column;

// See Note [Skipping blocks].
extern Dispatched<void(AttentionJob* job)> survey;
/// It may be infinity for a block that is not hidden.
extern Dispatched<float(const AttentionJob& job, std::span<const Column> columns, KeyRange keys)>
    score_ceiling;

/// `partials` has `partial_floats` for each column of the part, or of each part in turn.
extern Dispatched<void(const AttentionJob& job, std::int64_t group, std::int64_t part,
                       float* partials)>
    attend_decode_part;
extern Dispatched<void(const AttentionJob& job, std::int64_t group, float* partials)>
    join_decode_parts;

extern Dispatched<void(const AttentionJob& job, std::int64_t group, std::int64_t first_column)>
    attend_prefill;

/// Computes again the rows of the result that hold a NaN. See Note [Hidden keys].
void repair_attention(const AttentionJob& job);

/// What the gradient of one group works in, in floats.
struct GradientSpace {
  struct Place {
    std::int64_t offset = 0;
    std::int64_t stride = 0;
  };

  explicit GradientSpace(const AttentionPlan& plan);

  bool has_slopes = false;
  std::int64_t tasks;  ///< That need a space each.
  std::int64_t parts;  ///< Into so many, the keys are cut for the threads.
  std::int64_t floats = 0;
  /// With a row for each key. The wide ones are empty unless the dtype has 16 bits, and the slopes
  /// unless a step has any. For a bias, `of_keys` has the sums of its gradient.
  Place of_keys, of_values, weights, of_weights, slopes, wide_keys, wide_values;
  /// With a row for each column of a block.
  Place queries, cotangents;
  /// With a row for each feature; `of_queries` has that for each part.
  Place transposed_queries, transposed_cotangents, of_queries;
  /// With a row for each part: its largest score, and its sums of weights and weighted gradients.
  Place maxima, totals, deltas;
};

/// `scratch` has a GradientSpace for each task, or for each thread if they are fewer.
extern Dispatched<void(const AttentionJob& job, float* scratch)> attention_backward;

}  // namespace ferrule::detail::cpu
