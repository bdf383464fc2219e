// Recording attention, and spreading it over the pool.
#include "kernels/cpu/attention.h"

#include <algorithm>

#include "base/thread_pool.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

/// The least that pays for handing a task to another thread, in features of keys and values.
constexpr std::int64_t task_features = 8 * 1024;

bool has_mask_array(const AttentionShape& shape) {
  return shape.mask == MaskKind::Boolean || shape.mask == MaskKind::Additive;
}

std::int64_t groups_per_task(const AttentionPlan& plan) {
  const AttentionShape& shape = plan.shape;
  return task_features / (shape.keys * (shape.key_size + shape.value_size));
}

void run_few_columns(const AttentionJob& job, float* scratch) {
  const AttentionPlan& plan = job.plan;
  const std::int64_t parts = plan.parts();
  if (parts == 1) {
    parallel_ranges(plan.groups(), groups_per_task(plan),
                    [&](std::int64_t begin, std::int64_t end) {
                      std::array<float, few_columns*(max_head_size + 16)> partials;
                      for (std::int64_t group = begin; group < end; ++group) {
                        attend_to_part(job, group, 0, partials.data());
                        join_attended_parts(job, group, partials.data());
                      }
                    });
    return;
  }
  const std::int64_t part_floats = plan.columns() * plan.partial_floats();
  parallel_for(plan.groups() * parts, [&](std::int64_t task) {
    attend_to_part(job, task / parts, task % parts, scratch + task * part_floats);
  });
  for (std::int64_t group = 0; group < plan.groups(); ++group) {
    join_attended_parts(job, group, scratch + group * parts * part_floats);
  }
}

/// The arguments are the plan, q, k, v, out, and then the mask and the scratch space if any.
void run_attention(const Launch& launch) {
  const auto& plan = launch.value<AttentionPlan>(0);
  const AttentionJob job{plan,
                         launch.pointer<std::byte>(1),
                         launch.pointer<std::byte>(2),
                         launch.pointer<std::byte>(3),
                         has_mask_array(plan.shape) ? launch.pointer<std::byte>(5) : nullptr,
                         launch.pointer<std::byte>(4)};
  if (plan.columns() <= few_columns) {
    return run_few_columns(job, launch.pointer<float>(launch.args.size() - 1));
  }
  // Last columns first: under a causal mask they are the longest tasks.
  const std::int64_t blocks = ceil_div(plan.columns(), block_columns);
  parallel_for(plan.groups() * blocks, [&](std::int64_t task) {
    attend_in_lanes(job, task / blocks, (blocks - 1 - task % blocks) * block_columns);
  });
}

AttentionPlan::Strides4 strides_of(const Operand& operand) {
  AttentionPlan::Strides4 strides{};
  std::copy_n(operand.strides.begin(), std::min(operand.strides.size(), strides.size()),
              strides.begin());
  return strides;
}

Work work_of(const AttentionShape& shape) {
  const std::uint64_t features = shape.key_size + shape.value_size;
  std::uint64_t pairs = product(shape.queries, shape.keys);
  if (shape.mask == MaskKind::Causal) {
    const std::uint64_t seeing = std::min(shape.queries, shape.keys);
    pairs = seeing * shape.keys - seeing * (seeing - 1) / 2;
  }
  const std::uint64_t rows =
      product(shape.query_heads, shape.queries) + product(shape.key_heads, shape.keys);
  return {product(shape.batch, rows, features, size_of(shape.dtype)),
          product(2, shape.batch, shape.query_heads, pairs, features)};
}

}  // namespace

Column locate_column(const AttentionPlan& plan, std::int64_t group, std::int64_t column) {
  const AttentionShape& shape = plan.shape;
  const std::int64_t item = group / shape.key_heads;
  const std::int64_t head = group % shape.key_heads * plan.sharing() + column % plan.sharing();
  const std::int64_t query = column / plan.sharing();
  const std::int64_t causal_keys =
      std::max<std::int64_t>(0, query + 1 + shape.keys - shape.queries);
  return {.q = item * plan.q[0] + head * plan.q[1] + query * plan.q[2],
          .mask = item * plan.mask[0] + head * plan.mask[1] + query * plan.mask[2],
          .out = ((item * shape.query_heads + head) * shape.queries + query) * shape.value_size,
          .keys = shape.mask == MaskKind::Causal ? causal_keys : shape.keys};
}

bool attention_fits(const AttentionShape& shape) {
  return shape.key_size <= max_head_size && shape.value_size <= max_head_size;
}

void encode_attention(Encoder& encoder, const AttentionLaunch& launch) {
  static const auto& pipelines = *new PipelinesByDtype("attention", run_attention);
  const AttentionShape& shape = launch.shape;
  AttentionPlan plan{shape,
                     launch.scale,
                     strides_of(launch.q),
                     strides_of(launch.k),
                     strides_of(launch.v),
                     strides_of(launch.mask),
                     shape.keys};
  const std::int64_t max_parts = plan.columns() <= few_columns ? 64 / plan.groups() : 1;
  const std::int64_t parts = std::min(max_parts, shape.keys / 96);
  if (parts > 1) plan.part_keys = round_up(ceil_div(shape.keys, parts), 16);
  SmallVector<Arg, 7> args{Arg::value(plan), launch.q.data.read(), launch.k.data.read(),
                           launch.v.data.read(), launch.out.write()};
  if (has_mask_array(shape)) args.push_back(launch.mask.data.read());
  if (max_parts > 1) {
    // As much as for any number of keys, so that a decoder's steps all ask for the same.
    const std::size_t bytes = product(64, plan.columns(), plan.partial_floats(), sizeof(float));
    args.push_back(encoder.scratch(bytes).write());
  }
  encoder.commands().dispatch(pipelines[shape.dtype], {}, {}, {args.data(), args.size()},
                              work_of(shape));
}

}  // namespace ferrule::detail::cpu
