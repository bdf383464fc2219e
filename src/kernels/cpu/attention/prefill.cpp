// FlashAttention for prefill, which has many columns.
//
// Everything is transposed, so that each lane has a column: scores^T = k q^T and out^T = v^T p^T.
// The softmax then needs no work across lanes, and keys and values need no packing.
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/attention.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/attention/prefill.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/attention/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t block_keys = 10 * strip_rows;
/// Larger heads are taken in fewer keys at a time.
constexpr std::int64_t widened_floats = block_keys * 256;

/// Each array but the last has a row of `block_columns` for each feature or key.
struct Workspace {
  float queries[max_head_size * block_columns];
  float sums[max_head_size * block_columns];
  float scores[block_keys * block_columns];
  float maxima[block_columns];
  float weights[block_columns];
  float widened[widened_floats];
};
static_assert(sizeof(Workspace) <= workspace_bytes);

/// Turns a panel's scores into weights, and scales the sums so far to match.
void weigh(Workspace& space, Panel panel, std::int64_t value_size) {
  for (std::int64_t c = panel.first; c < panel.first + panel.count; c += lanes<float>) {
    const Rows<float> scores{space.scores + c, block_columns};
    const Floats old_top = load(space.maxima + c);
    Floats top = old_top;
    for (std::int64_t key = 0; key < panel.keys; ++key) top = hn::Max(top, load(scores[key]));
    Floats total = splat(0.0F);
    for (std::int64_t key = 0; key < panel.keys; ++key) {
      const Floats weights = math::exp(hn::Sub(load(scores[key]), top));
      store(weights, scores[key]);
      total = hn::Add(total, weights);
    }
    const Floats factor = math::exp(hn::Sub(old_top, top));
    store(top, space.maxima + c);
    store(hn::MulAdd(load(space.weights + c), factor, total), space.weights + c);
    if (hn::AllTrue(float_tag, hn::Eq(top, old_top))) continue;
    const Rows<float> sums{space.sums + c, block_columns};
    for (std::int64_t i = 0; i < value_size; ++i) store(hn::Mul(load(sums[i]), factor), sums[i]);
  }
}

/// Rounds two numbers to bfloat16, and makes a pair of them. A weight's NaN may be lost, but its
/// total keeps that.
HWY_INLINE Floats pair_of(Floats first, Floats second) {
  const auto rounded = [](Floats x) HWY_ATTR { return bfloat16_words<true>(x); };
  return as_floats(
      hn::Or(hn::ShiftRight<16>(rounded(first)), hn::And(rounded(second), splat(0xffff0000U))));
}

/// Makes each row of `pairs` out of two of `rows`, which may be the same memory.
template <typename T>
void pair_rows(Rows<const T> rows, TileSize size, Rows<float> pairs) {
  for (std::int64_t row = 0; row < size.rows; row += 2) {
    for (std::int64_t i = 0; i < size.columns; i += lanes<float>) {
      const std::int64_t left = size.columns - i;
      store_up_to(pair_of(load_up_to(rows[row] + i, left),
                          load_up_to(rows[row + 1] + i, row + 1 < size.rows ? left : 0)),
                  pairs[row / 2] + i, left);
    }
  }
}

template <typename T>
void add_values(const AttentionPlan& plan, const Columns<T>& columns, Rows<const T> values,
                KeyRange taken, Workspace& space) {
  const std::int64_t size = plan.shape.value_size;
  // Written-out attention rounds its weights anyway.
  if (!plan.shape.score.is_literal || !takes_pairs<T>(plan)) {
    return columns.add_keys(as_floats(values, {taken.count, size}, space.widened), taken,
                            space.scores, size, space.sums);
  }
  pair_rows(values, {taken.count, size}, {space.widened, size});
  pair_rows<float>({space.scores, block_columns}, {taken.count, block_columns},
                   {space.scores, block_columns});
  columns.template add_keys<PairArithmetic>({space.widened, size},
                                            {taken.first, ceil_div(taken.count, std::int64_t{2})},
                                            space.scores, size, space.sums);
}

template <typename T>
void attend(const AttentionJob& job, std::int64_t group, std::int64_t first_column) {
  const AttentionShape& shape = job.plan.shape;
  Workspace& space = *reinterpret_cast<Workspace*>(thread_workspace());
  Columns<T> columns(job, group, first_column);
  columns.read(job.q, &Column::q, shape.key_size, shape.score.scale,
               {space.sums, round_up(shape.key_size, 16)}, space.queries);
  const Rows<const T> all_keys = rows_of_group<T>(job, job.k, job.plan.layout.k, group);
  const Rows<const T> all_values = rows_of_group<T>(job, job.v, job.plan.layout.v, group);
  const std::int64_t step = std::min(
      block_keys, round_down<std::int64_t>(widened_floats / shape.head_size(), strip_rows));
  do {
    columns.start(space.maxima, space.weights);
    std::fill_n(space.sums, shape.value_size * block_columns, 0.0F);
    for (std::int64_t first = columns.keys().first; first < columns.keys().end(); first += step) {
      const KeyRange taken{first, std::min(step, columns.keys().end() - first)};
      if (columns.skips(taken)) continue;
      const auto widened = [&]() HWY_ATTR {
        return as_floats(all_keys.from(first), {taken.count, shape.key_size}, space.widened);
      };
      columns.multiply_keys(all_keys.from(first), widened, taken, space.queries, shape.key_size,
                            space.scores);
      columns.finish_scores(space.scores, taken);
      columns.for_each_panel(taken,
                             [&](Panel panel) HWY_ATTR { weigh(space, panel, shape.value_size); });
      add_values(job.plan, columns, all_values.from(first), taken, space);
    }
  } while (columns.takes_back_skipped(space.maxima));
  columns.write(space.sums, shape.value_size, space.weights, space.queries);
}

}  // namespace

void attend_prefill(const AttentionJob& job, std::int64_t group, std::int64_t first_column) {
  visit_float(job.plan.shape.dtype,
              [&]<typename T>(std::type_identity<T>) { attend<T>(job, group, first_column); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(attend_prefill);
#endif
