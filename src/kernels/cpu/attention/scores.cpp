// The steps that scores take, and how high they can get.
#include <atomic>
#include <cmath>

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/attention/scores.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

/// A score array's elements for some keys of one column. Bools are bytes, and come as 0 or 1.
template <typename T>
struct ArrayRow {
  const T* first;
  std::int64_t step;

  [[nodiscard]] float at(std::int64_t key) const { return static_cast<float>(first[key * step]); }

  /// Lanes from `count` on repeat an element or are 0.
  [[nodiscard]] HWY_INLINE Floats from(std::int64_t key, std::int64_t count) const {
    if (step != 1 || (sizeof(T) == 1 && count < lanes<float>)) return gathered(key, count);
    if constexpr (sizeof(T) == 1) {
      const hn::Rebind<std::uint8_t, Tag<float>> byte_tag;
      return hn::ConvertTo(float_tag, hn::PromoteTo(int_tag, hn::LoadU(byte_tag, first + key)));
    } else {
      return load_up_to(first + key, count);
    }
  }

  [[nodiscard]] HWY_NOINLINE Floats gathered(std::int64_t key, std::int64_t count) const {
    HWY_ALIGN float all[lanes<float>];
    for (std::int64_t i = 0; i < lanes<float>; ++i) all[i] = at(key + std::min(i, count - 1));
    return load(all);
  }
};

/// Calls `visit` with a function that gives a column's ArrayRow, from key `first` on.
template <typename Visit>
HWY_INLINE void visit_array(const AttentionJob& job, int array, std::int64_t first,
                            const Visit& visit) {
  const std::int64_t step = job.plan.layout.arrays[array][3];
  const auto typed = [&]<typename T>(std::type_identity<T>) HWY_ATTR {
    const T* const start = reinterpret_cast<const T*>(job.arrays[array]) + first * step;
    visit([=](const Column& column) { return ArrayRow<T>{start + column.arrays[array], step}; });
  };
  const Dtype dtype = job.plan.shape.arrays[array].dtype;
  if (dtype == Dtype::Bool) return typed(std::type_identity<std::uint8_t>{});
  visit_float(dtype, typed);
}

/// Takes a vector of scores, and perhaps their slopes, through a step with an array.
struct ArrayStep {
  float* scores;
  float* slopes;
  float fill;
  bool is_literal;

  template <typename T>
  HWY_INLINE void take(ArrayRow<T> /*row*/, std::int64_t at, Floats operand) const {
    const Floats score = load(scores + at);
    if constexpr (sizeof(T) == 1) {
      const auto hides = hn::Eq(operand, splat(0.0F));
      store(hn::IfThenElse(hides, splat(fill), score), scores + at);
      if (slopes != nullptr) store(hn::IfThenZeroElse(hides, load(slopes + at)), slopes + at);
    } else {
      const auto hides = hn::Eq(operand, splat(is_literal ? not_a_number : -infinity));
      store(hn::IfThenElse(hides, operand, hn::Add(score, operand)), scores + at);
    }
  }
};

/// `take_array(array, step)` takes all `count` scores through a step with an array.
template <typename TakeArray>
HWY_INLINE void take_steps(const ScoreFunction& score, float* scores, std::int64_t count,
                           Slopes slopes, const TakeArray& take_array) {
  if (slopes.data != nullptr) std::fill_n(slopes.data, count, 1.0F);
  for (int i = 0, array = 0; i < score.steps.count; ++i) {
    const ScoreStep step = score.steps[i];
    float* const own_slopes = i >= slopes.first_step ? slopes.data : nullptr;
    if (step.op == ScoreOp::Array) {
      take_array(array++, ArrayStep{scores, own_slopes, step.value, score.is_literal});
      continue;
    }
    for (std::int64_t at = 0; at < count; at += lanes<float>) {
      const bool scales = step.op == ScoreOp::Scale;
      const Floats result =
          scales ? hn::Mul(load(scores + at), splat(step.value)) : math::tanh(load(scores + at));
      store(result, scores + at);
      if (own_slopes == nullptr) continue;
      const Floats slope = scales ? splat(step.value) : hn::NegMulAdd(result, result, splat(1.0F));
      store(hn::Mul(load(own_slopes + at), slope), own_slopes + at);
    }
  }
}

/// For a vector of columns, from lane `lane` of a block on.
template <typename RowOf>
HWY_INLINE void take_transposed(const ArrayStep& step, const RowOf& row_of,
                                std::span<const Column> columns, std::int64_t lane,
                                std::int64_t keys) {
  const std::int64_t last = std::ssize(columns) - 1;
  for (std::int64_t key = 0; key < keys; key += lanes<float>) {
    Floats square[lanes<float>];
    FERRULE_UNROLL
    for (std::int64_t i = 0; i < lanes<float>; ++i) {
      const auto row = row_of(columns[std::min(lane + i, last)]);
      prefetch<2>(row.first, (key + block_columns) * row.step);
      square[i] = row.from(key, keys - key);
    }
    transpose(square);
    for (std::int64_t i = 0; i < std::min(lanes<float>, keys - key); ++i)
      step.take(row_of(columns[0]), (key + i) * block_columns + lane, square[i]);
  }
}

bool is_same_for_all(std::span<const Column> columns, int array) {
  return std::ranges::all_of(
      columns, [&](const Column& own) { return own.arrays[array] == columns[0].arrays[array]; });
}

struct Extremes {
  float lowest;
  float highest;  ///< NaN if any is.
};

/// With `is_corner`, of two elements only.
Extremes extremes_of(const AttentionJob& job, int array, std::span<const Column> columns,
                     KeyRange keys, bool is_corner) {
  Extremes found{};
  visit_array(job, array, keys.first, [&](const auto& row_of) HWY_ATTR {
    if (is_corner) {
      const float a = row_of(columns.back()).at(0);
      const float b = row_of(columns.front()).at(keys.count - 1);
      found = {std::min(a, b), std::max(a, b)};
      return;
    }
    Floats lowest = splat(infinity);
    Floats highest = splat(-infinity);
    auto has_nan = hn::Lt(lowest, highest);
    for (const Column& column : is_same_for_all(columns, array) ? columns.first(1) : columns) {
      const auto row = row_of(column);
      for (std::int64_t key = 0; key < keys.count; key += lanes<float>) {
        const Floats values = keys.count - key >= lanes<float>
                                  ? row.from(key, lanes<float>)
                                  : row.gathered(key, keys.count - key);
        lowest = hn::Min(lowest, values);
        highest = hn::Max(highest, values);
        has_nan = hn::Or(has_nan, hn::IsNaN(values));
      }
    }
    found = {hn::GetLane(hn::MinOfLanes(float_tag, lowest)),
             hn::AllFalse(float_tag, has_nan) ? hn::GetLane(hn::MaxOfLanes(float_tag, highest))
                                              : not_a_number};
  });
  return found;
}

float ceiling_after_steps(const AttentionJob& job, std::span<const Column> columns, KeyRange keys,
                          bool is_corner) {
  const AttentionShape& shape = job.plan.shape;
  float ceiling = is_corner ? 0 : job.largest_product;
  int array = 0;
  for (const ScoreStep& step : shape.score.steps) {
    if (step.op == ScoreOp::Scale) {
      ceiling = step.value > 0 ? ceiling * step.value : not_a_number;
    } else if (step.op == ScoreOp::Tanh) {
      ceiling = ceiling < infinity ? 1 : not_a_number;
    } else {
      const auto [lowest, highest] = extremes_of(job, array, columns, keys, is_corner);
      if (shape.arrays[array++].dtype != Dtype::Bool) {
        ceiling = highest == -infinity && !shape.score.is_literal ? highest : ceiling + highest;
      } else if (highest == 0 || (lowest == 0 && step.value > ceiling)) {
        ceiling = step.value;
      }
    }
  }
  return ceiling;
}

/// NaN if any is not finite.
float largest_magnitude(const std::byte* array, Dtype dtype, const AttentionLayout::Steps& steps,
                        const std::array<std::int64_t, 4>& sizes) {
  std::atomic<std::int32_t> largest = 0;
  const auto scan = [&]<typename T>(const T* data, std::int64_t begin, std::int64_t end) HWY_ATTR {
    // The bits of magnitudes are in their order, with the NaNs last.
    Ints own = hn::Zero(int_tag);
    for (std::int64_t row = begin; row < end;) {
      const std::int64_t head = row / sizes[2];
      const T* from = data + head / sizes[1] * steps[0] + head % sizes[1] * steps[1] +
                      row % sizes[2] * steps[2];
      for (const std::int64_t stop = std::min(end, (head + 1) * sizes[2]); row < stop;
           ++row, from += steps[2]) {
        for (std::int64_t i = 0; i < sizes[3]; i += lanes<float>)
          own = hn::Max(own, hn::BitCast(int_tag, hn::Abs(load_up_to(from + i, sizes[3] - i))));
      }
    }
    const std::int32_t bits = hn::GetLane(hn::MaxOfLanes(int_tag, own));
    for (std::int32_t seen = largest; seen < bits && !largest.compare_exchange_weak(seen, bits);) {
    }
  };
  parallel_ranges(sizes[0] * sizes[1] * sizes[2], 64 * 1024 / sizes[3],
                  [&](std::int64_t begin, std::int64_t end) {
                    visit_float(dtype, [&]<typename T>(std::type_identity<T>) {
                      scan(reinterpret_cast<const T*>(array), begin, end);
                    });
                  });
  const auto magnitude = std::bit_cast<float>(largest.load());
  return std::isfinite(magnitude) ? magnitude : not_a_number;
}

}  // namespace

void take_steps_in_block(const AttentionJob& job, std::span<const Column> columns, KeyRange keys,
                         float* scores, Slopes slopes) {
  const auto take_array = [&](int array, const ArrayStep& step) HWY_ATTR {
    const bool is_shared = is_same_for_all(columns, array);
    visit_array(job, array, keys.first, [&](const auto& row_of) HWY_ATTR {
      for (std::int64_t lane = 0; lane < std::ssize(columns); lane += lanes<float>) {
        if (!is_shared) {
          take_transposed(step, row_of, columns, lane, keys.count);
          continue;
        }
        const auto row = row_of(columns[0]);
        for (std::int64_t key = 0; key < keys.count; ++key)
          step.take(row, key * block_columns + lane, splat(row.at(key)));
      }
    });
  };
  take_steps(job.plan.shape.score, scores, keys.count * block_columns, slopes, take_array);
}

void take_steps_in_column(const AttentionJob& job, Column column, KeyRange keys, float* scores) {
  const auto take_array = [&](int array, const ArrayStep& step) HWY_ATTR {
    visit_array(job, array, keys.first, [&](const auto& row_of) HWY_ATTR {
      const auto row = row_of(column);
      for (std::int64_t key = 0; key < keys.count; key += lanes<float>)
        step.take(row, key, row.from(key, keys.count - key));
    });
  };
  take_steps(job.plan.shape.score, scores, keys.count, {}, take_array);
}

float score_ceiling(const AttentionJob& job, std::span<const Column> columns, KeyRange keys) {
  // Two corners are enough to tell that most blocks are seen.
  if (!job.may_skip || !(ceiling_after_steps(job, columns, keys, true) < hidden_score))
    return infinity;
  return ceiling_after_steps(job, columns, keys, false);
}

void survey(AttentionJob* surveyed) {
  AttentionJob& job = *surveyed;
  const AttentionShape& shape = job.plan.shape;
  const AttentionLayout& layout = job.plan.layout;
  job.may_skip = shape.score.steps.array_count() > 0;
  job.largest_product = not_a_number;
  if (!job.may_skip || (!shape.score.is_literal && !shape.has_bias())) return;
  if (!shape.repays_survey()) {
    job.may_skip = !shape.score.is_literal;
    return;
  }
  const auto of_keys = [&](const std::byte* array, const auto& steps, std::int64_t size) {
    return largest_magnitude(array, shape.dtype, steps,
                             {shape.batch, shape.key_heads, shape.keys, size});
  };
  if (shape.score.is_literal)
    job.may_skip = !std::isnan(of_keys(job.v, layout.v, shape.value_size));
  if (!shape.has_bias()) return;
  job.largest_product =
      largest_magnitude(job.q, shape.dtype, layout.q,
                        {shape.batch, shape.query_heads, shape.queries, shape.key_size}) *
      of_keys(job.k, layout.k, shape.key_size) * std::abs(shape.score.scale) *
      static_cast<float>(shape.key_size);
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(take_steps_in_block);
FERRULE_DISPATCH(take_steps_in_column);
FERRULE_DISPATCH(score_ceiling);
FERRULE_DISPATCH(survey);
#endif
