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

/// Each array but the last has a row of `block_columns` for each feature or key.
struct Workspace {
  float queries[max_head_size * block_columns];
  float sums[max_head_size * block_columns];
  float scores[block_keys * block_columns];
  float maxima[block_columns];
  float weights[block_columns];
  float widened[block_columns * max_head_size];
};
static_assert(sizeof(Workspace) <= workspace_bytes && block_keys <= block_columns);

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

template <typename T>
void attend(const AttentionJob& job, std::int64_t group, std::int64_t first_column) {
  const AttentionShape& shape = job.plan.shape;
  Workspace& space = *reinterpret_cast<Workspace*>(thread_workspace());
  const Columns<T> columns(job, group, first_column);
  columns.read(job.q, &Column::q, shape.key_size, job.plan.scale,
               {space.widened, round_up(shape.key_size, 16)}, space.queries);
  columns.start(space.maxima, space.weights);
  std::fill_n(space.sums, shape.value_size * block_columns, 0.0F);
  const Rows<const T> all_keys = rows_of_group<T>(job, job.k, job.plan.layout.k, group);
  const Rows<const T> all_values = rows_of_group<T>(job, job.v, job.plan.layout.v, group);
  for (std::int64_t first = 0; first < columns.keys(); first += block_keys) {
    const KeyRange taken{first, std::min(block_keys, columns.keys() - first)};
    columns.multiply_keys(
        as_floats(all_keys.from(first), {taken.count, shape.key_size}, space.widened), taken,
        space.queries, shape.key_size, space.scores);
    columns.mask(space.scores, first, taken.count);
    columns.for_each_panel(taken,
                           [&](Panel panel) HWY_ATTR { weigh(space, panel, shape.value_size); });
    columns.add_keys(
        as_floats(all_values.from(first), {taken.count, shape.value_size}, space.widened), taken,
        space.scores, shape.value_size, space.sums);
  }
  columns.write(space.sums, shape.value_size, space.weights, space.widened);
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
