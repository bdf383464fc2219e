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

/// The arguments are the plan, q, k, v, out, and then those that there are of the mask, the sinks,
/// the cotangent and the scratch space.
void run_attention(const Launch& launch) {
  const auto& plan = launch.value<AttentionPlan>(0);
  std::size_t next = 1;
  const auto take = [&](bool is_there = true) {
    return is_there ? launch.pointer<std::byte>(next++) : nullptr;
  };
  AttentionJob job{.plan = plan, .q = take(), .k = take(), .v = take(), .out = take()};
  job.mask = take(plan.shape.has_mask_array());
  job.sinks = reinterpret_cast<const float*>(take(plan.shape.has_sinks));
  job.cotangent = take(plan.layout.cotangent.has_value());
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
  if (job.mask != nullptr || (plan.shape.mask == MaskKind::Causal && plan.shape.queries > 1))
    repair_attention(job);
}

}  // namespace

Column locate_column(const AttentionPlan& plan, std::int64_t group, std::int64_t column) {
  const AttentionShape& shape = plan.shape;
  const std::int64_t item = group / shape.key_heads;
  const std::int64_t head = group % shape.key_heads * plan.sharing() + column % plan.sharing();
  const std::int64_t query = column / plan.sharing();
  const std::int64_t causal_keys =
      std::max<std::int64_t>(0, query + 1 + shape.keys - shape.queries);
  const auto within = [&](const AttentionLayout::Steps& steps) {
    return item * steps[0] + head * steps[1] + query * steps[2];
  };
  const AttentionLayout& layout = plan.layout;
  const PackedGradients packed(shape);
  return {
      .q = within(layout.q),
      .mask = within(layout.mask),
      .out = layout.cotangent
                 ? item * packed.size + query * packed.q.position_step + head * shape.key_size
                 : ((item * shape.queries + query) * shape.query_heads + head) * shape.value_size,
      .cotangent = layout.cotangent ? within(*layout.cotangent) : 0,
      .head = head,
      .keys = shape.mask == MaskKind::Causal ? causal_keys : shape.keys};
}

bool CpuKernels::has_attention(const AttentionShape& shape, const AttentionLayout& layout) const {
  return std::max(shape.key_size, shape.value_size) <= max_head_size && !layout.has_logsumexp;
}

void CpuKernels::attention(Encoder& encoder, const AttentionLaunch& launch) const {
  static const auto& pipelines = *new PipelinesByDtype("attention", run_attention);
  static const auto& gradients = *new PipelinesByDtype("attention_gradient", run_attention);
  const AttentionShape& shape = launch.shape;
  AttentionPlan plan{shape, launch.scale, launch.layout, shape.keys};
  const std::int64_t max_parts = plan.columns() <= most_decode_columns ? 64 / plan.groups() : 1;
  const std::int64_t parts = std::min(max_parts, shape.keys / 96);
  if (parts > 1) plan.part_keys = round_up(ceil_div(shape.keys, parts), 16);
  SmallVector<Arg, 9> args{Arg::value(plan), launch.q.read(), launch.k.read(), launch.v.read(),
                           launch.out.write()};
  if (shape.has_mask_array()) args.push_back(launch.mask.read());
  if (shape.has_sinks) args.push_back(launch.sinks.read());
  if (launch.layout.cotangent) {
    const std::int64_t spaces = std::min<std::int64_t>(pool_size(), plan.groups());
    args.push_back(launch.cotangent.read());
    args.push_back(
        encoder.scratch(product(spaces, GradientSpace(plan).floats, sizeof(float))).write());
  } else if (max_parts > 1) {
    // As much as for any number of keys, so that a decoder's steps all ask for the same.
    const std::size_t bytes = product(64, plan.columns(), plan.partial_floats(), sizeof(float));
    args.push_back(encoder.scratch(bytes).write());
  }
  encoder.commands().dispatch((launch.layout.cotangent ? gradients : pipelines)[shape.dtype], {},
                              {}, {args.data(), args.size()}, launch.work());
}

}  // namespace ferrule::detail::cpu
