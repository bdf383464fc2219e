// FlashAttention for decode, which has few columns: keys and values are read once and in place.
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/attention.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/attention/decode.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/attention/attention-inl.h"
#include "kernels/cpu/gemm/gemv-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t block_keys = 256;
/// The largest score until there is one. Unlike -infinity, it can be subtracted from that.
constexpr float no_score = std::numeric_limits<float>::lowest();

/// One column's running result. The weights so far are relative to the largest score.
struct Partial {
  float* sums;
  std::int64_t padded_size;

  Partial(const AttentionPlan& plan, float* partials, std::int64_t index)
      : sums(partials + index * plan.partial_floats()), padded_size(plan.partial_floats() - 16) {}
  [[nodiscard]] float& top() const { return sums[padded_size]; }
  [[nodiscard]] float& weight() const { return sums[padded_size + 1]; }

  HWY_INLINE void raise_top(float score) const {
    if (!(score > top())) return;
    const Floats factor = math::exp(splat(top() - score));
    for (std::int64_t i = 0; i < padded_size; i += lanes<float>) {
      store(hn::Mul(load(sums + i), factor), sums + i);
    }
    weight() *= hn::GetLane(factor);
    top() = score;
  }
};

/// Turns scores into weights, in place.
void weigh(float* scores, std::int64_t count, const Partial& partial) {
  Floats top = splat(no_score);
  for (std::int64_t i = 0; i < count; i += lanes<float>) top = hn::Max(top, load(scores + i));
  partial.raise_top(hn::GetLane(hn::MaxOfLanes(float_tag, top)));
  top = splat(partial.top());
  Floats total = splat(0.0F);
  for (std::int64_t i = 0; i < count; i += lanes<float>) {
    const Floats weights = math::exp(hn::Sub(load(scores + i), top));
    store(weights, scores + i);
    total = hn::Add(total, weights);
  }
  partial.weight() += sum_of(total);
}

template <typename T>
void attend(const AttentionJob& job, std::int64_t group, std::int64_t part, float* partials) {
  const AttentionPlan& plan = job.plan;
  const AttentionShape& shape = plan.shape;
  const std::int64_t count = plan.columns();
  HWY_ALIGN float queries[most_decode_columns * max_head_size];
  HWY_ALIGN float score_block[most_decode_columns * block_keys];
  const Rows<float> scores{score_block, block_keys};
  std::array<Column, most_decode_columns> columns;
  std::fill_n(partials, count * plan.partial_floats(), 0.0F);
  for (std::int64_t c = 0; c < count; ++c) {
    columns[c] = locate_column(plan, group, c);
    const T* query = reinterpret_cast<const T*>(job.q) + columns[c].q;
    for (std::int64_t i = 0; i < shape.key_size; i += lanes<float>) {
      store(hn::Mul(load_up_to(query + i, shape.key_size - i), splat(plan.scale)),
            queries + c * max_head_size + i);
    }
    Partial(plan, partials, c).top() = no_score;
  }

  const Rows<const T> keys = rows_of_group<T>(job, job.k, plan.layout.k, group);
  const Rows<const T> values = rows_of_group<T>(job, job.v, plan.layout.v, group);
  const std::int64_t end = std::min(shape.keys, (part + 1) * plan.part_keys);
  for (std::int64_t first = part * plan.part_keys; first < end; first += block_keys) {
    const std::int64_t taken = std::min(block_keys, end - first);
    for (std::int64_t key = 0; key < taken; key += dot_group) {
      dot_rows<true>(Rows<const float>{queries, max_head_size}, count, keys.from(first + key),
                     taken - key, shape.key_size, scores.from(0, key));
    }
    for (std::int64_t c = 0; c < count; ++c) {
      apply_mask<T>(job, columns[c], first, taken, {scores[c], 1});
      // Keys that causality hides, and the padding to whole vectors.
      std::fill(scores[c] + std::clamp<std::int64_t>(columns[c].keys - first, 0, taken),
                scores[c] + round_up(taken, lanes<float>), -infinity);
      weigh(scores[c], taken, Partial(plan, partials, c));
    }
    add_gemv<true>(Rows<const float>{score_block, block_keys}, 1, count, values.from(first), taken,
                   shape.value_size, {partials, plan.partial_floats()});
  }
}

/// Adds a later part's result to a column's first.
void absorb(const Partial& total, const Partial& part) {
  total.raise_top(part.top());
  const Floats factor = math::exp(splat(part.top() - total.top()));
  for (std::int64_t i = 0; i < total.padded_size; i += lanes<float>) {
    store(hn::MulAdd(load(part.sums + i), factor, load(total.sums + i)), total.sums + i);
  }
  total.weight() += part.weight() * hn::GetLane(factor);
}

template <typename T>
void join(const AttentionJob& job, std::int64_t group, float* partials) {
  const AttentionPlan& plan = job.plan;
  const std::int64_t size = plan.shape.value_size;
  const std::int64_t columns = plan.columns();
  const std::int64_t parts = plan.parts();
  for (std::int64_t c = 0; c < columns; ++c) {
    const Partial total(plan, partials, c);
    for (std::int64_t part = 1; part < parts; ++part) {
      absorb(total, Partial(plan, partials, part * columns + c));
    }
    const Column column = locate_column(plan, group, c);
    if (job.sinks != nullptr) {
      total.raise_top(job.sinks[column.head]);
      total.weight() += hn::GetLane(math::exp(splat(job.sinks[column.head] - total.top())));
    }
    T* out = reinterpret_cast<T*>(job.out) + column.out;
    for (std::int64_t i = 0; i < size; i += lanes<float>) {
      const Floats mean =
          total.weight() == 0 ? splat(0.0F) : hn::Div(load(total.sums + i), splat(total.weight()));
      store_up_to(mean, out + i, size - i);
    }
  }
}

}  // namespace

void attend_decode_part(const AttentionJob& job, std::int64_t group, std::int64_t part,
                        float* partials) {
  visit_float(job.plan.shape.dtype,
              [&]<typename T>(std::type_identity<T>) { attend<T>(job, group, part, partials); });
}

void join_decode_parts(const AttentionJob& job, std::int64_t group, float* partials) {
  visit_float(job.plan.shape.dtype,
              [&]<typename T>(std::type_identity<T>) { join<T>(job, group, partials); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(attend_decode_part);
FERRULE_DISPATCH(join_decode_parts);
#endif
