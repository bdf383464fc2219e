// The backward pass of attention. As in prefill.cpp each lane has a column, but a block of
// columns keeps its weights for all keys, so that nothing is computed twice.
//
// Where there are fewer groups than threads, the threads go through a group's blocks together, each
// with a part of the keys. A block for each would multiply the memory by their number.
#include <optional>
#include <utility>
#include <vector>

#include "base/cancellation.h"
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/attention.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/attention/backward.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/attention/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// So many keys' weights stay in the first cache.
constexpr std::int64_t cached_keys = 96;

/// One group's work. Its steps for different parts may run at once.
template <typename T>
class Group {
 public:
  Group(const AttentionJob& job, std::int64_t group, const GradientSpace& space, float* memory)
      : job_(job), shape_(job.plan.shape), group_(group), space_(space), memory_(memory) {}

  void clear_sums(std::int64_t part) const {
    const KeyRange own = share({0, shape_.keys}, part);
    std::fill_n(rows(space_.of_keys)[own.first], own.count * space_.of_keys.stride, 0.0F);
    std::fill_n(rows(space_.of_values)[own.first], own.count * space_.of_values.stride, 0.0F);
  }

  /// Makes floats of the keys and values.
  void widen([[maybe_unused]] std::int64_t part) const {
    if constexpr (!std::is_same_v<T, float>) {
      const KeyRange own = share({0, shape_.keys}, part);
      as_floats(stored_keys().from(own.first), {own.count, shape_.key_size},
                rows(space_.wide_keys)[own.first]);
      as_floats(stored_values().from(own.first), {own.count, shape_.value_size},
                rows(space_.wide_values)[own.first]);
    }
  }

  /// Finishes the last block, and reads the one from column `first` on, if there is one.
  void turn_to(std::int64_t first) {
    if (first > 0) store_block(first - block_columns);
    if (first < job_.plan.columns()) read_block(first);
  }

  void read_block(std::int64_t first) {
    const Columns<T>& columns = block_.emplace(job_, group_, first);
    columns.read(job_.q, &Column::q, shape_.key_size, shape_.score.scale, rows(space_.queries),
                 rows(space_.transposed_queries).data);
    columns.read(job_.cotangent, &Column::cotangent, shape_.value_size, 1, rows(space_.cotangents),
                 rows(space_.transposed_cotangents).data);
    columns.start(rows(space_.maxima)[space_.parts], rows(space_.totals)[space_.parts]);
  }

  /// The weights, relative to the part's largest score, and their gradients.
  void weigh(std::int64_t part) const {
    const Columns<T>& columns = block();
    const KeyRange own = share(columns.keys(), part);
    const Rows<float> weights = rows(space_.weights).from(own.first);
    const Rows<float> gradients = rows(space_.of_weights).from(own.first);
    columns.multiply_keys(
        stored_keys().from(own.first), [&] { return keys().from(own.first); }, own,
        rows(space_.transposed_queries).data, shape_.key_size, weights.data);
    for (std::int64_t key = own.first; key < own.end(); key += cached_keys) {
      const Slopes slopes{space_.has_slopes ? rows(space_.slopes)[key] : nullptr,
                          job_.plan.layout.bias_step.value_or(-1) + 1};
      columns.finish_scores(rows(space_.weights)[key],
                            {key, std::min(cached_keys, own.end() - key)}, slopes);
    }
    columns.multiply_keys(
        stored_values().from(own.first), [&] { return values().from(own.first); }, own,
        rows(space_.transposed_cotangents).data, shape_.value_size, gradients.data);

    std::fill_n(rows(space_.maxima)[part], block_columns, no_score);
    std::fill_n(rows(space_.totals)[part], block_columns, 0.0F);
    std::fill_n(rows(space_.deltas)[part], block_columns, 0.0F);
    columns.for_each_panel(own, [&](Panel panel) HWY_ATTR {
      for (std::int64_t c = panel.first; c < panel.first + panel.count; c += lanes<float>) {
        Floats top = load(rows(space_.maxima)[part] + c);
        for (std::int64_t key = 0; key < panel.keys; ++key)
          top = hn::Max(top, load(weights[key] + c));
        Floats total = splat(0.0F);
        Floats delta = splat(0.0F);
        for (std::int64_t key = 0; key < panel.keys; ++key) {
          const Floats weight = math::exp(hn::Sub(load(weights[key] + c), top));
          store(weight, weights[key] + c);
          total = hn::Add(total, weight);
          delta = hn::MulAdd(weight, load(gradients[key] + c), delta);
        }
        store(top, rows(space_.maxima)[part] + c);
        store(total, rows(space_.totals)[part] + c);
        store(delta, rows(space_.deltas)[part] + c);
      }
    });
  }

  /// After `weigh`: whether that must be done again, with the keys that were skipped.
  bool takes_back_skipped() {
    std::array<float, block_columns> maxima;
    for (std::int64_t c = 0; c < block_columns; c += lanes<float>) store(top_of(c), &maxima[c]);
    return block_ && block_->takes_back_skipped(maxima.data());
  }

  /// Turns the weights into shares of all, and their gradients into those of the scores.
  void differentiate_softmax(std::int64_t part) const {
    const Columns<T>& columns = block();
    const KeyRange own = share(columns.keys(), part);
    const Rows<float> weights = rows(space_.weights).from(own.first);
    const Rows<float> gradients = rows(space_.of_weights).from(own.first);
    columns.for_each_panel(own, [&](Panel panel) HWY_ATTR {
      for (std::int64_t c = panel.first; c < panel.first + panel.count; c += lanes<float>) {
        const auto [factor, mean] = normalizer(part, c);
        for (std::int64_t key = 0; key < panel.keys; ++key) {
          const Floats weight = hn::Mul(load(weights[key] + c), factor);
          store(weight, weights[key] + c);
          Floats gradient = hn::Mul(weight, hn::Sub(load(gradients[key] + c), mean));
          if (space_.has_slopes)
            gradient = hn::Mul(gradient, load(rows(space_.slopes)[own.first + key] + c));
          store(gradient, gradients[key] + c);
        }
      }
    });
  }

  /// Adds to the gradients of the part's keys and values, and leaves its term of the queries'.
  void backpropagate(std::int64_t part) const {
    differentiate_softmax(part);
    const Columns<T>& columns = block();
    const KeyRange own = share(columns.keys(), part);
    const Rows<float> weights = rows(space_.weights).from(own.first);
    const Rows<float> gradients = rows(space_.of_weights).from(own.first);
    add_columns(own, weights, rows(space_.cotangents), shape_.value_size, rows(space_.of_values));
    add_columns(own, gradients, rows(space_.queries), shape_.key_size, rows(space_.of_keys));
    const Rows<float> term = rows(space_.of_queries).from(part * shape_.key_size);
    std::fill(term[0], term[shape_.key_size], 0.0F);
    for (std::int64_t key = 0; key < own.count; key += cached_keys)
      columns.add_keys(keys().from(own.first + key),
                       {own.first + key, std::min(cached_keys, own.count - key)}, gradients[key],
                       shape_.key_size, term.data);
  }

  /// For the gradient of a bias, where there is one part.
  void add_to_bias() const {
    differentiate_softmax(0);
    const KeyRange own = block().keys();
    block().for_each_panel(own, [&](Panel panel) HWY_ATTR {
      for (std::int64_t key = own.first; key < own.first + panel.keys; ++key) {
        float* const sums = rows(space_.of_keys)[key];
        for (std::int64_t c = panel.first; c < panel.first + panel.count; c += lanes<float>)
          store(hn::Add(load(sums + c), load(rows(space_.of_weights)[key] + c)), sums + c);
      }
    });
  }

  /// Stores those sums for the block from column `first` on. The group is of the first items.
  template <typename Bias>
  void store_bias(std::int64_t first) const {
    const std::int64_t count = std::min(block_columns, job_.plan.columns() - first);
    const Rows<float> by_column{rows(space_.weights).data, shape_.keys};
    transpose(by_column, rows(space_.of_keys), {count, shape_.keys});
    for (std::int64_t c = 0; c < count; ++c) {
      const std::int64_t head = group_ * shape_.sharing() + (first + c) % shape_.sharing();
      const std::int64_t row = head * shape_.queries + (first + c) / shape_.sharing();
      convert_run(by_column[c], reinterpret_cast<Bias*>(job_.out) + row * shape_.keys, shape_.keys);
    }
  }

  /// Stores the gradients of the keys and values.
  void end(std::int64_t part) const {
    const PackedGradients packed(shape_);
    const KeyRange own = share({0, shape_.keys}, part);
    const std::int64_t head = group_ % shape_.key_heads;
    T* const row = packed_row();
    const auto put = [&](Rows<const float> sums, std::int64_t size, PackedGradients::Part where) {
      for (std::int64_t key = own.first; key < own.first + own.count; ++key)
        convert_run(sums[key], row + where.first + head * size + key * where.position_step, size);
    };
    put(rows(space_.of_keys), shape_.key_size, packed.k);
    put(rows(space_.of_values), shape_.value_size, packed.v);
    if (shape_.score.has_sinks && head == 0 && part == 0)
      std::fill(row + packed.sinks + shape_.query_heads * shape_.queries, row + packed.size,
                static_cast<T>(0.0F));
  }

 private:
  struct Normalizer {
    Floats factor;  ///< From a part's weights to shares of all.
    Floats mean;    ///< Of the weights' gradients.
  };

  /// The largest scores of the columns from `c` on. The sinks count as one more part.
  [[nodiscard]] Floats top_of(std::int64_t c) const {
    Floats top = splat(no_score);
    for (std::int64_t part = 0; part <= space_.parts; ++part)
      top = hn::Max(top, load(rows(space_.maxima)[part] + c));
    return top;
  }

  [[nodiscard]] Normalizer normalizer(std::int64_t part, std::int64_t c) const {
    const Rows<const float> maxima = rows(space_.maxima).from(0, c);
    const Floats top = top_of(c);
    Floats total = splat(0.0F);
    Floats delta = splat(0.0F);
    for (std::int64_t other = 0; other <= space_.parts; ++other) {
      const Floats scale = math::exp(hn::Sub(load(maxima[other]), top));
      total = hn::MulAdd(scale, load(rows(space_.totals)[other] + c), total);
      if (other < space_.parts)
        delta = hn::MulAdd(scale, load(rows(space_.deltas)[other] + c), delta);
    }
    Floats inverse = hn::Div(splat(1.0F), total);
    if (!shape_.score.is_literal) inverse = hn::IfThenZeroElse(hn::Eq(total, splat(0.0F)), inverse);
    return {hn::Mul(math::exp(hn::Sub(load(maxima[part]), top)), inverse), hn::Mul(delta, inverse)};
  }

  /// Adds to each key's row of `sums` the features of the columns that see it, times their weights.
  void add_columns(KeyRange own, Rows<const float> weights, Rows<const float> features,
                   std::int64_t size, Rows<float> sums) const {
    std::int64_t done = 0;
    block().for_each_panel(own, [&](Panel panel) HWY_ATTR {
      multiply({weights[done] + panel.first,
                {block_columns, 1},
                features.from(panel.first),
                block().count() - panel.first,
                sums.from(own.first + done),
                true},
               panel.keys - done, size);
      done = panel.keys;
    });
  }

  /// The gradients of the block's queries and sinks.
  void store_block(std::int64_t first) const {
    const Columns<T>& columns = block();
    float* const sum = rows(space_.of_queries).data;
    const std::int64_t floats = shape_.key_size * block_columns;
    for (std::int64_t part = 1; part < space_.parts; ++part)
      for (std::int64_t i = 0; i < floats; i += lanes<float>)
        store(hn::Add(load(sum + i), load(sum + part * floats + i)), sum + i);
    std::array<float, block_columns> each;
    each.fill(1 / shape_.score.scale);
    columns.write(sum, shape_.key_size, each.data(), rows(space_.queries).data);
    if (!shape_.score.has_sinks) return;

    for (std::int64_t c = 0; c < columns.count(); c += lanes<float>) {
      const auto [factor, mean] = normalizer(space_.parts, c);
      const Floats weight = hn::Mul(load(rows(space_.totals)[space_.parts] + c), factor);
      store(hn::Neg(hn::Mul(weight, mean)), each.data() + c);
    }
    T* const of_sinks = packed_row() + PackedGradients(shape_).sinks;
    for (std::int64_t c = 0; c < columns.count(); ++c)
      of_sinks[columns[c].head * shape_.queries + (first + c) / shape_.sharing()] =
          static_cast<T>(each[c]);
  }

  [[nodiscard]] KeyRange share(KeyRange all, std::int64_t part) const {
    const std::int64_t first = all.count * part / space_.parts;
    return {all.first + first, all.count * (part + 1) / space_.parts - first};
  }
  [[nodiscard]] Rows<float> rows(GradientSpace::Place place) const {
    return {memory_ + place.offset, place.stride};
  }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `turn_to` comes before each use.
  [[nodiscard]] const Columns<T>& block() const { return *block_; }
  [[nodiscard]] T* packed_row() const {
    return reinterpret_cast<T*>(job_.out) +
           group_ / shape_.key_heads * PackedGradients(shape_).size;
  }
  [[nodiscard]] Rows<const T> stored_keys() const {
    return rows_of_group<T>(job_, job_.k, job_.plan.layout.k, group_);
  }
  [[nodiscard]] Rows<const T> stored_values() const {
    return rows_of_group<T>(job_, job_.v, job_.plan.layout.v, group_);
  }
  [[nodiscard]] Rows<const float> keys() const {
    if constexpr (std::is_same_v<T, float>) return stored_keys();
    return rows(space_.wide_keys);
  }
  [[nodiscard]] Rows<const float> values() const {
    if constexpr (std::is_same_v<T, float>) return stored_values();
    return rows(space_.wide_values);
  }

  const AttentionJob& job_;
  const AttentionShape& shape_;
  std::int64_t group_;
  const GradientSpace& space_;
  float* memory_;
  std::optional<Columns<T>> block_;
};

/// `for_each(parts, step)` calls `step(group, part)` for each part of each group that it has.
template <typename T, typename ForEach>
void take_steps(const AttentionPlan& plan, std::int64_t parts, const ForEach& for_each) {
  for_each(parts, [](Group<T>& group, std::int64_t part) {
    group.clear_sums(part);
    group.widen(part);
  });
  for (std::int64_t first = 0;; first += block_columns) {
    for_each(1, [&](Group<T>& group, std::int64_t /*part*/) { group.turn_to(first); });
    if (first >= plan.columns()) break;
    cancellation_point();
    for_each(parts, [](Group<T>& group, std::int64_t part) { group.weigh(part); });
    if (plan.shape.score.steps.array_count() > 0) {
      for_each(1, [&](Group<T>& group, std::int64_t /*part*/) {
        if (!group.takes_back_skipped()) return;
        for (std::int64_t part = 0; part < parts; ++part) group.weigh(part);
      });
    }
    for_each(parts, [](Group<T>& group, std::int64_t part) { group.backpropagate(part); });
  }
  for_each(parts, [](Group<T>& group, std::int64_t part) { group.end(part); });
}

/// A task takes one block of columns, in all the items that share its part of the bias.
template <typename T>
void differentiate_bias(const AttentionJob& job, const GradientSpace& space, std::int64_t task,
                        float* memory) {
  const std::int64_t blocks = ceil_div(job.plan.columns(), block_columns);
  const std::int64_t first = task % blocks * block_columns;
  const Group<T> leader(job, task / blocks, space, memory);
  leader.clear_sums(0);
  for (std::int64_t index = task / blocks; index < job.plan.groups();
       index += space.tasks / blocks) {
    cancellation_point();
    Group<T> group(job, index, space, memory);
    group.widen(0);
    group.read_block(first);
    group.weigh(0);
    if (group.takes_back_skipped()) group.weigh(0);
    group.add_to_bias();
  }
  if (job.plan.shape.array_of(job.plan.layout.bias_step.value_or(0)).dtype == Dtype::Float32)
    return leader.template store_bias<float>(first);
  leader.template store_bias<T>(first);
}

template <typename T>
void differentiate(const AttentionJob& job, float* scratch) {
  const GradientSpace space(job.plan);
  const std::int64_t count = space.tasks;
  if (space.parts == 1) {
    parallel_for(count, [&](std::int64_t task) {
      float* const memory = scratch + space.floats * (count <= pool_size() ? task : pool_slot());
      if (job.plan.layout.bias_step) return differentiate_bias<T>(job, space, task, memory);
      Group<T> group(job, task, space, memory);
      take_steps<T>(job.plan, 1, [&](std::int64_t /*parts*/, const auto& step) { step(group, 0); });
    });
    return;
  }
  std::vector<Group<T>> groups;
  groups.reserve(count);
  for (std::int64_t group = 0; group < count; ++group)
    groups.emplace_back(job, group, space, scratch + space.floats * group);
  take_steps<T>(job.plan, space.parts, [&](std::int64_t parts, const auto& step) {
    parallel_for(count * parts,
                 [&](std::int64_t task) { step(groups[task / parts], task % parts); });
  });
}

}  // namespace

void attention_backward(const AttentionJob& job, float* scratch) {
  visit_float(job.plan.shape.dtype,
              [&]<typename T>(std::type_identity<T>) { differentiate<T>(job, scratch); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(attention_backward);

namespace ferrule::detail::cpu {

GradientSpace::GradientSpace(const AttentionPlan& plan)
    : tasks(plan.groups()),
      parts(std::clamp<std::int64_t>(pool_size() / tasks, 1,
                                     ceil_div(plan.shape.keys, block_columns))) {
  const AttentionShape& shape = plan.shape;
  // Where a mask gives minus infinity the weight is 0, and so is the gradient.
  for (int i = 0; i < shape.score.steps.count; ++i) {
    const ScoreStep& step = shape.score.steps[i];
    has_slopes |=
        step.op != ScoreOp::Array || (shape.array_of(i).dtype == Dtype::Bool && step != mask_step);
  }
  if (plan.layout.bias_step) {
    tasks = shape.array_of(*plan.layout.bias_step).items * shape.key_heads *
            ceil_div(plan.columns(), block_columns);
    parts = 1;
  }
  const auto take = [&](std::int64_t rows, std::int64_t stride) {
    return Place{std::exchange(floats, floats + round_up(rows * stride, 16)), stride};
  };
  const std::int64_t key_row = round_up(shape.key_size, block_columns);
  const std::int64_t value_row = round_up(shape.value_size, block_columns);
  of_keys = take(shape.keys, key_row);
  of_values = take(shape.keys, value_row);
  weights = take(shape.keys, block_columns);
  of_weights = take(shape.keys, block_columns);
  slopes = take(has_slopes ? shape.keys : 0, block_columns);
  wide_keys = take(is_half(shape.dtype) ? shape.keys : 0, shape.key_size);
  wide_values = take(is_half(shape.dtype) ? shape.keys : 0, shape.value_size);
  queries = take(block_columns, key_row);
  cotangents = take(block_columns, value_row);
  transposed_queries = take(shape.key_size, block_columns);
  transposed_cotangents = take(shape.value_size, block_columns);
  of_queries = take(parts * shape.key_size, block_columns);
  maxima = take(parts + 1, block_columns);
  totals = take(parts + 1, block_columns);
  deltas = take(parts, block_columns);
}

}  // namespace ferrule::detail::cpu
#endif
