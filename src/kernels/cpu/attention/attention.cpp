// Recording attention, and spreading it over the pool.
#include "kernels/cpu/attention/attention.h"

#include <algorithm>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/prefetch.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

/// The least that pays for handing a task to another thread, in features of keys and values.
constexpr std::int64_t task_features = 8 * 1024;

void run_decode(const AttentionJob& job, float* scratch) {
  const AttentionPlan& plan = job.plan;
  const std::int64_t parts = plan.parts();
  if (parts == 1) {
    const std::int64_t features = plan.shape.keys * (plan.shape.key_size + plan.shape.value_size);
    return parallel_items(plan.groups(), task_features / features, [&](std::int64_t group) {
      std::array<float, most_decode_columns*(max_head_size + 16)> partials;
      attend_decode_part(job, group, 0, partials.data());
      join_decode_parts(job, group, partials.data());
    });
  }
  const std::int64_t part_floats = plan.columns() * plan.partial_floats();
  parallel_for(plan.groups() * parts, [&](std::int64_t task) {
    attend_decode_part(job, task / parts, task % parts, scratch + task * part_floats);
  });
  // The parts are in other cores' caches, and would otherwise come one at a time.
  prefetch_run(scratch, plan.groups() * parts * part_floats);
  for (std::int64_t group = 0; group < plan.groups(); ++group) {
    join_decode_parts(job, group, scratch + group * parts * part_floats);
  }
}

/// The arguments are the plan, q, k, v, out, and then those that there are of the score arrays, the
/// sinks, the scales, the cotangent and the scratch space.
void run_attention(const Launch& launch) {
  const auto& plan = launch.value<AttentionPlan>(0);
  std::size_t next = 1;
  const auto take = [&](bool is_there = true) {
    return is_there ? launch.pointer<std::byte>(next++) : nullptr;
  };
  AttentionJob job{.plan = plan, .q = take(), .k = take(), .v = take(), .out = take()};
  std::generate_n(job.arrays.begin(), plan.shape.score.steps.array_count(), take);
  job.sinks = reinterpret_cast<const float*>(take(plan.shape.score.has_sinks));
  if (plan.shape.bits != 0) std::ranges::generate(job.scales, take);
  job.cotangent = take(plan.layout.cotangent.has_value());
  survey(&job);
  if (plan.layout.cotangent) return attention_backward(job, launch.pointer<float>(next));
  if (plan.columns() <= most_decode_columns) {
    run_decode(job, launch.pointer<float>(launch.args.size() - 1));
  } else {
    // Last columns first: under a causal mask they are the longest tasks.
    const std::int64_t blocks = ceil_div(plan.columns(), block_columns);
    parallel_for(plan.groups() * blocks, [&](std::int64_t task) {
      attend_prefill(job, task / blocks, (blocks - 1 - task % blocks) * block_columns);
    });
  }
  if (plan.shape.score.hides_keys() && (plan.shape.queries > 1 || job.arrays[0] != nullptr))
    repair_attention(job);
}

}  // namespace

Column locate_column(const AttentionPlan& plan, std::int64_t group, std::int64_t column) {
  const AttentionShape& shape = plan.shape;
  const std::int64_t item = group / shape.key_heads;
  const std::int64_t head = group % shape.key_heads * shape.sharing() + column % shape.sharing();
  const std::int64_t query = column / shape.sharing();
  const std::int64_t own_key = query + shape.keys - shape.queries;
  const auto within = [&](const AttentionLayout::Steps& steps) {
    return item * steps[0] + head * steps[1] + query * steps[2];
  };
  const AttentionLayout& layout = plan.layout;
  const PackedGradients packed(shape);
  std::array<std::int64_t, most_score_arrays> arrays{};
  for (int i = 0; i < shape.score.steps.array_count(); ++i) {
    const AttentionLayout::Steps& steps = layout.arrays[i];
    arrays[i] = item % shape.arrays[i].items * steps[0] + head * steps[1] + query * steps[2];
  }
  return {
      .q = within(layout.q),
      .arrays = arrays,
      .out = layout.cotangent
                 ? item * packed.size + query * packed.q.position_step + head * shape.key_size
                 : ((item * shape.queries + query) * shape.query_heads + head) * shape.value_size,
      .cotangent = layout.cotangent ? within(*layout.cotangent) : 0,
      .head = head,
      .first_key = std::max<std::int64_t>(own_key - shape.behind(), 0),
      .end_key = std::clamp<std::int64_t>(own_key + shape.ahead() + 1, 0, shape.keys)};
}

bool CpuKernels::has_attention(const AttentionShape& shape, const AttentionLayout& layout) const {
  if (shape.head_size() > max_head_size || layout.logsumexp_terms != 0) return false;
  if (shape.bits == 0) return true;
  // Codes are for decode, where they are unpacked a few neighbouring keys at a time.
  const auto has_no_gaps = [&](const AttentionLayout::Steps& steps, std::int64_t size) {
    return shape.keys == 1 || steps[2] == size;
  };
  for (std::size_t i = 0; i < layout.scales.size(); ++i) {
    const std::int64_t size = i < 2 ? shape.key_size : shape.value_size;
    if (!has_no_gaps(layout.scales[i], size / shape.group_size) ||
        !has_no_gaps(i < 2 ? layout.k : layout.v, size * shape.bits / 32))
      return false;
  }
  return shape.queries * shape.sharing() <= most_decode_columns;
}

void CpuKernels::attention(Encoder& encoder, const AttentionLaunch& launch) const {
  static const auto& pipelines = *new PipelinesByDtype("attention", run_attention);
  static const auto& gradients = *new PipelinesByDtype("attention_gradient", run_attention);
  static const auto& of_biases = *new PipelinesByDtype("attention_bias_gradient", run_attention);
  const AttentionShape& shape = launch.shape;
  AttentionPlan plan{shape, launch.layout, shape.keys};
  const std::int64_t max_parts = plan.columns() <= most_decode_columns ? 64 / plan.groups() : 1;
  const std::int64_t keys = shape.keys - plan.first_key();
  const std::int64_t parts = std::min(max_parts, keys / 96);
  if (parts > 1) plan.part_keys = round_up(ceil_div(keys, parts), 16);
  SmallVector<Arg, 16> args{Arg::value(plan), launch.q.read(), launch.k.read(), launch.v.read(),
                            launch.out.write()};
  for (int i = 0; i < shape.score.steps.array_count(); ++i) args.push_back(launch.arrays[i].read());
  if (shape.score.has_sinks) args.push_back(launch.sinks.read());
  for (std::size_t i = 0; shape.bits != 0 && i < launch.scales.size(); ++i)
    args.push_back(launch.scales[i].read());
  if (launch.layout.cotangent) {
    const GradientSpace space(plan);
    const std::int64_t spaces = std::min<std::int64_t>(pool_size(), space.tasks);
    args.push_back(launch.cotangent.read());
    args.push_back(encoder.scratch(product(spaces, space.floats, sizeof(float))).write());
  } else if (max_parts > 1) {
    // As much as for any number of keys, so that a decoder's steps all ask for the same.
    const std::size_t bytes = product(64, plan.columns(), plan.partial_floats(), sizeof(float));
    args.push_back(encoder.scratch(bytes).write());
  }
  const PipelinesByDtype& named = launch.layout.bias_step   ? of_biases
                                  : launch.layout.cotangent ? gradients
                                                            : pipelines;
  encoder.commands().dispatch(named[shape.dtype], {}, {}, {args.data(), args.size()},
                              launch.work());
}

}  // namespace ferrule::detail::cpu
