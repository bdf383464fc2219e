// FlashAttention for decode, which has few columns: keys and values are read once and in place.
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/quantized/quantized_rows.h"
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

/// A group's keys or values, which may be codes.
template <typename T>
class StoredRows {
 public:
  /// `first_scales` is 0 for the keys, and 2 for the values.
  StoredRows(const AttentionJob& job, std::int64_t group, int first_scales)
      : job_(job), group_(group), first_scales_(first_scales) {}

  /// Calls `visit(rows, done, count)` for runs that make up the range.
  template <typename Visit>
  HWY_INLINE void for_each_run(KeyRange range, const Visit& visit) const {
    constexpr std::int64_t unpacked_keys = 32;
    const bool is_plain = job_.plan.shape.bits == 0;
    const std::int64_t step = is_plain ? range.count : unpacked_keys;
    for (std::int64_t done = 0; done < range.count; done += step) {
      const KeyRange run{range.first + done, std::min(step, range.count - done)};
      visit(is_plain ? stored<T>().from(run.first) : unpacked(run), done, run.count);
    }
  }

 private:
  template <typename Element>
  [[nodiscard]] Rows<const Element> stored() const {
    const AttentionLayout& layout = job_.plan.layout;
    return first_scales_ == 0 ? rows_of_group<Element>(job_, job_.k, layout.k, group_)
                              : rows_of_group<Element>(job_, job_.v, layout.v, group_);
  }

  [[nodiscard]] Rows<const T> unpacked(KeyRange run) const {
    const AttentionShape& shape = job_.plan.shape;
    const QuantizedMatmulShape matrix{.dtype = shape.dtype,
                                      .format = {Coding::Affine, shape.bits, shape.group_size},
                                      .k = first_scales_ == 0 ? shape.key_size : shape.value_size};
    const auto part = [&](int i) {
      return reinterpret_cast<const std::byte*>(
          rows_of_group<T>(job_, job_.scales[i], job_.plan.layout.scales[i], group_)[run.first]);
    };
    const auto* codes = reinterpret_cast<const std::byte*>(stored<std::uint32_t>()[run.first]);
    std::byte* const out = thread_workspace();
    dequantize_rows(matrix,
                    {codes, part(first_scales_), part(first_scales_ + 1), run.count,
                     codes + (shape.keys - run.first) * matrix.row_bytes()},
                    out, reinterpret_cast<float*>(out + workspace_bytes / 2));
    return {reinterpret_cast<const T*>(out), matrix.k};
  }

  const AttentionJob& job_;
  std::int64_t group_;
  int first_scales_;
};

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
      store(hn::Mul(load_up_to(query + i, shape.key_size - i), splat(shape.score.scale)),
            queries + c * max_head_size + i);
    }
    Partial(plan, partials, c).top() = no_score;
  }

  const StoredRows<T> keys(job, group, 0);
  const StoredRows<T> values(job, group, 2);
  const std::int64_t begin = plan.first_key() + part * plan.part_keys;
  const std::int64_t end = std::min(shape.keys, begin + plan.part_keys);
  for (std::int64_t first = begin; first < end; first += block_keys) {
    const KeyRange taken{first, std::min(block_keys, end - first)};
    if (job.may_skip && score_ceiling(job, std::span(columns).first(count), taken) == -infinity)
      continue;
    keys.for_each_run(taken, [&](Rows<const T> rows, std::int64_t done, std::int64_t run) HWY_ATTR {
      for (std::int64_t key = 0; key < run; key += dot_group) {
        dot_rows<true>(Rows<const float>{queries, max_head_size}, count, rows.from(key), run - key,
                       shape.key_size, scores.from(0, done + key));
      }
    });
    for (std::int64_t c = 0; c < count; ++c) {
      if (!shape.score.steps.empty()) take_steps_in_column(job, columns[c], taken, scores[c]);
      // Keys that are out of reach, and the padding to whole vectors.
      const auto place = [&](std::int64_t key) {
        return scores[c] + std::clamp<std::int64_t>(key - first, 0, taken.count);
      };
      std::fill(scores[c], place(columns[c].first_key), -infinity);
      std::fill(place(columns[c].end_key), scores[c] + round_up(taken.count, lanes<float>),
                -infinity);
      weigh(scores[c], taken.count, Partial(plan, partials, c));
    }
    values.for_each_run(
        taken, [&](Rows<const T> rows, std::int64_t done, std::int64_t run) HWY_ATTR {
          add_gemv<true>(Rows<const float>{score_block + done, block_keys}, 1, count, rows, run,
                         shape.value_size, {partials, plan.partial_floats()});
        });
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
    const bool is_empty = total.weight() == 0 && !plan.shape.score.is_literal;
    for (std::int64_t i = 0; i < size; i += lanes<float>) {
      const Floats mean =
          is_empty ? splat(0.0F) : hn::Div(load(total.sums + i), splat(total.weight()));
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
