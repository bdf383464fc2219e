// The two forms of attention. Neither holds more than one block of scores.
//
// The query heads that share a key head are taken together, so keys and values are read once for
// all of them. A *column* is one query of one such head; a *group* is a batch item's key head.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/kernel_set.h"

namespace ferrule::detail::cpu {

inline constexpr std::int64_t max_head_size = 256;
/// Up to this many columns, a group is attended to with dot products along the features.
inline constexpr std::int64_t few_columns = 8;
/// Otherwise each lane has a column, and a task takes up to this many.
inline constexpr std::int64_t block_columns = 64;

struct AttentionPlan {
  AttentionShape shape;
  float scale;
  using Strides4 = std::array<std::int64_t, 4>;
  Strides4 q;
  Strides4 k;
  Strides4 v;
  Strides4 mask;
  /// With few columns, a group's keys are cut into parts of this many, to give more tasks.
  std::int64_t part_keys;

  [[nodiscard]] std::int64_t sharing() const { return shape.query_heads / shape.key_heads; }
  [[nodiscard]] std::int64_t columns() const { return shape.queries * sharing(); }
  [[nodiscard]] std::int64_t groups() const { return shape.batch * shape.key_heads; }
  [[nodiscard]] std::int64_t parts() const { return (shape.keys + part_keys - 1) / part_keys; }
  /// A part leaves, for each column, a weighted sum of values, its top score and its total weight.
  [[nodiscard]] std::int64_t partial_floats() const {
    return (shape.value_size + 15) / 16 * 16 + 16;
  }
};

struct AttentionJob {
  const AttentionPlan& plan;
  const std::byte* q;
  const std::byte* k;
  const std::byte* v;
  const std::byte* mask;
  std::byte* out;
};

/// Where one column is in each array, in elements, and how many keys it may see.
struct Column {
  std::int64_t q;
  std::int64_t mask;
  std::int64_t out;
  std::int64_t keys;
};
Column locate_column(const AttentionPlan& plan, std::int64_t group, std::int64_t column);

inline std::int64_t group_offset(const AttentionPlan& plan, const AttentionPlan::Strides4& strides,
                                 std::int64_t group) {
  return group / plan.shape.key_heads * strides[0] + group % plan.shape.key_heads * strides[1];
}

/// `partials` has `partial_floats` for each column of the part, or of each part in turn.
void attend_to_part(const AttentionJob& job, std::int64_t group, std::int64_t part,
                    float* partials);
void join_attended_parts(const AttentionJob& job, std::int64_t group, float* partials);

void attend_in_lanes(const AttentionJob& job, std::int64_t group, std::int64_t first_column);

}  // namespace ferrule::detail::cpu
