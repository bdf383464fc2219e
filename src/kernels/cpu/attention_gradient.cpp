// The gradients of attention. As in attention_lanes.cpp each lane has a column, but a block of
// columns keeps its weights for all keys, so that nothing is computed twice.
#include "kernels/cpu/attention.h"
#include "kernels/cpu/support.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention_gradient.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// So many keys' weights stay in the first cache.
constexpr std::int64_t cached_keys = 96;

struct Workspace {
  float queries[block_columns * max_head_size];
  float cotangents[block_columns * max_head_size];
  float turned[max_head_size * block_columns];
  float tops[block_columns];
  float of_sinks[block_columns];  ///< At first, their weights.
};
static_assert(sizeof(Workspace) <= workspace_bytes);

/// Turns the scores into weights, and the gradients of the weights into those of the scores.
void pull_through_softmax(const GradientSpace& space, Workspace& own, std::int64_t keys,
                          std::int64_t columns) {
  for (std::int64_t c = 0; c < columns; c += lanes<float>) {
    const Rows<float> weights{space.weights + c, block_columns};
    const Rows<float> gradients{space.of_weights + c, block_columns};
    Floats top = load(own.tops + c);
    for (std::int64_t key = 0; key < keys; ++key) top = hn::Max(top, load(weights[key]));
    const Floats sink =
        hn::Mul(load(own.of_sinks + c), math::exp(hn::Sub(load(own.tops + c), top)));
    Floats total = sink;
    Floats mean = splat(0.0F);
    for (std::int64_t key = 0; key < keys; ++key) {
      const Floats weight = math::exp(hn::Sub(load(weights[key]), top));
      store(weight, weights[key]);
      total = hn::Add(total, weight);
      mean = hn::MulAdd(weight, load(gradients[key]), mean);
    }
    const Floats factor =
        hn::IfThenZeroElse(hn::Eq(total, splat(0.0F)), hn::Div(splat(1.0F), total));
    mean = hn::Mul(mean, factor);
    store(hn::Neg(hn::Mul(hn::Mul(sink, factor), mean)), own.of_sinks + c);
    for (std::int64_t key = 0; key < keys; ++key) {
      const Floats weight = hn::Mul(load(weights[key]), factor);
      store(weight, weights[key]);
      store(hn::Mul(weight, hn::Sub(load(gradients[key]), mean)), gradients[key]);
    }
  }
}

template <typename T>
void differentiate(const AttentionJob& job, std::int64_t group, std::int64_t part,
                   std::int64_t parts, const GradientSpace& space) {
  const AttentionPlan& plan = job.plan;
  const AttentionShape& shape = plan.shape;
  Workspace& own = *reinterpret_cast<Workspace*>(thread_workspace());
  const Rows<const float> keys = as_floats(rows_of_group<T>(job, job.k, plan.layout.k, group),
                                           {shape.keys, shape.key_size}, space.widened);
  const Rows<const float> values =
      as_floats(rows_of_group<T>(job, job.v, plan.layout.v, group), {shape.keys, shape.value_size},
                space.widened + (sizeof(T) == 2 ? shape.keys * space.key_row : 0));
  const Rows<float> queries{own.queries, space.key_row};
  const Rows<float> cotangents{own.cotangents, space.value_row};
  const Rows<float> turned{own.turned, block_columns};
  const Rows<float> weights{space.weights, block_columns};
  const Rows<float> gradients{space.of_weights, block_columns};
  const PackedGradients packed(shape);
  T* const of_sinks =
      reinterpret_cast<T*>(job.out) + group / shape.key_heads * packed.size + packed.sinks;
  std::fill(space.of_keys, space.weights, 0.0F);

  for (std::int64_t first = part * block_columns; first < plan.columns();
       first += parts * block_columns) {
    const Columns<T> columns(job, group, first);
    const std::int64_t seen = columns.keys();
    const std::int64_t count = columns.count();
    columns.read(job.q, &Column::q, shape.key_size, plan.scale, queries, own.turned);
    multiply({keys.data, {keys.stride, 1}, turned, shape.key_size, weights, false}, seen, count);
    const std::int64_t unmasked = shape.mask == MaskKind::Causal ? columns[0].keys : 0;
    for (std::int64_t key = unmasked; key < seen; key += cached_keys)
      columns.mask(weights[key], key, std::min(cached_keys, seen - key));
    columns.read(job.cotangent, &Column::cotangent, shape.value_size, 1, cotangents, own.turned);
    multiply({values.data, {values.stride, 1}, turned, shape.value_size, gradients, false}, seen,
             count);
    columns.start(own.tops, own.of_sinks);
    pull_through_softmax(space, own, seen, count);

    multiply({weights.data,
              {block_columns, 1},
              cotangents,
              count,
              {space.of_values, space.value_row},
              true},
             seen, shape.value_size);
    multiply(
        {gradients.data, {block_columns, 1}, queries, count, {space.of_keys, space.key_row}, true},
        seen, shape.key_size);
    std::fill(turned[0], turned[shape.key_size], 0.0F);
    for (std::int64_t key = 0; key < seen; key += cached_keys)
      multiply({keys[key],
                {1, keys.stride},
                gradients.from(key),
                std::min(cached_keys, seen - key),
                turned,
                true},
               shape.key_size, count);
    std::fill_n(own.tops, block_columns, 1 / plan.scale);
    columns.write(own.turned, shape.key_size, own.tops, own.queries);
    for (std::int64_t c = 0; shape.has_sinks && c < count; ++c)
      of_sinks[columns[c].head * shape.queries + (first + c) / plan.sharing()] =
          static_cast<T>(own.of_sinks[c]);
  }
}

template <typename T>
void join(const AttentionJob& job, std::int64_t group, std::int64_t parts,
          const GradientSpace& space) {
  const AttentionShape& shape = job.plan.shape;
  const PackedGradients packed(shape);
  const std::int64_t head = group % shape.key_heads;
  const std::int64_t part_floats = GradientSpace::floats(shape);
  T* const row = reinterpret_cast<T*>(job.out) + group / shape.key_heads * packed.size;
  const auto add_up = [&](Rows<const float> terms, std::int64_t size, PackedGradients::Part where) {
    T* const out = row + where.first + head * size;
    for (std::int64_t key = 0; key < shape.keys; ++key) {
      for (std::int64_t i = 0; i < size; i += lanes<float>) {
        Floats sum = load(terms[key] + i);
        for (std::int64_t part = 1; part < parts; ++part)
          sum = hn::Add(sum, load(terms[key] + part * part_floats + i));
        store_up_to(sum, out + key * where.position_step + i, size - i);
      }
    }
  };
  add_up({space.of_keys, space.key_row}, shape.key_size, packed.k);
  add_up({space.of_values, space.value_row}, shape.value_size, packed.v);
  if (shape.has_sinks && head == 0)
    std::fill(row + packed.sinks + shape.query_heads * shape.queries, row + packed.size,
              static_cast<T>(0.0F));
}

}  // namespace

void run_gradient_part(const AttentionJob& job, std::int64_t group, std::int64_t part,
                       std::int64_t parts, float* memory) {
  visit_float(job.plan.shape.dtype, [&]<typename T>(std::type_identity<T>) {
    differentiate<T>(job, group, part, parts, {job.plan.shape, memory});
  });
}

void run_gradient_join(const AttentionJob& job, std::int64_t group, std::int64_t parts,
                       float* memory) {
  visit_float(job.plan.shape.dtype, [&]<typename T>(std::type_identity<T>) {
    join<T>(job, group, parts, {job.plan.shape, memory});
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(run_gradient_part);
HWY_EXPORT(run_gradient_join);

void differentiate_part(const AttentionJob& job, std::int64_t group, std::int64_t part,
                        std::int64_t parts, float* memory) {
  HWY_DYNAMIC_DISPATCH(run_gradient_part)(job, group, part, parts, memory);
}

void join_differentiated_parts(const AttentionJob& job, std::int64_t group, std::int64_t parts,
                               float* memory) {
  HWY_DYNAMIC_DISPATCH(run_gradient_join)(job, group, parts, memory);
}

}  // namespace ferrule::detail::cpu
#endif
