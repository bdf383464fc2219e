// Launches the kernel of attention.device.h.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/sizes.h"
#include "kernels/gpu/kernels.h"

namespace ferrule::detail {

namespace {

constexpr std::int64_t lanes = 8;
constexpr std::int64_t most_threads = 512;
constexpr std::size_t running_softmax_bytes = 48;

TeamGrid plan_grid(const AttentionShape& shape, std::int64_t width, int compute_units) {
  const std::int64_t rows = shape.batch * shape.query_heads * shape.queries;
  const std::int64_t keys_in_flight = is_half(shape.dtype) ? 4 : 2;
  const std::int64_t threads = rows > 2 * compute_units ? most_threads / 4 : most_threads;
  const std::int64_t members = std::clamp(power_of_two_from(ceil_div(shape.keys, keys_in_flight)),
                                          warp_threads / width, threads / width);
  // A second dispatch costs about as much as a few rounds of loads.
  const std::int64_t step = members * keys_in_flight;
  const std::int64_t rounds = shape.keys / step;
  const std::int64_t room = compute_units * threads_per_unit / (rows * members * width);
  const shader::Split split =
      split_rows(shape.keys, rounds >= 6 ? std::min(room, rounds) : 1, step);
  return {make_size(rows, split.parts), make_size(width, members), split};
}

}  // namespace

shader::Masking masking_of(MaskKind kind) {
  switch (kind) {
    case MaskKind::Causal: return shader::Masking::Causal;
    case MaskKind::Boolean: return shader::Masking::Boolean;
    case MaskKind::Additive: return shader::Masking::Additive;
    case MaskKind::None: break;
  }
  return shader::Masking::None;
}

// Every query reads all its keys, so a long prompt is better served by matrix products.
bool suits_attention_kernel(const AttentionShape& shape) {
  return std::max(shape.key_size, shape.value_size) <= warp_threads * lanes &&
         (shape.queries <= 16 || shape.queries * shape.keys <= 256 * 256);
}

void encode_attention(Encoder& encoder, const PipelineTable& table, const AttentionLaunch& launch) {
  const AttentionShape& shape = launch.shape;
  const auto width = static_cast<int>(
      power_of_two_from(ceil_div(std::max(shape.key_size, shape.value_size), lanes)));
  Alignment of_result;
  of_result.include(launch.out);
  const bool aligned = launch.layout.is_aligned && of_result.bytes() == 16 &&
                       shape.key_size % lanes == 0 && shape.value_size % lanes == 0;
  const Pipeline& pipeline = table.get(encoder, variant_key(shape.dtype, width, aligned), [&] {
    return define_attention(shape.dtype, width, aligned);
  });
  const TeamGrid teams = plan_grid(shape, width, encoder.device().info().compute_units);

  const auto& [q, k, v, mask, cotangent, is_aligned, has_logsumexp] = launch.layout;
  const std::int64_t group = shape.query_heads / shape.key_heads;
  ParameterBlock parameters;
  parameters.append(
      shader::AttentionParameters{.split = teams.split,
                                  .keys = shape.keys,
                                  .key_stride = k[2],
                                  .value_stride = v[2],
                                  .mask_stride = mask[3],
                                  .hidden_from_first = shape.queries - 1,
                                  .heads_with_sinks = shape.has_sinks ? shape.query_heads : 0,
                                  .key_size = static_cast<int>(shape.key_size),
                                  .value_size = static_cast<int>(shape.value_size),
                                  .scale = launch.scale,
                                  .masking = masking_of(shape.mask)});
  parameters.append_walk(
      std::array{WalkAxis<5>{group, {q[1], 0, 0, mask[1], 0}},
                 WalkAxis<5>{shape.key_heads, {group * q[1], k[1], v[1], group * mask[1], 0}},
                 WalkAxis<5>{shape.queries, {q[2], 0, 0, mask[2], 1}},
                 WalkAxis<5>{shape.batch, {q[0], k[0], v[0], mask[0], 0}}});

  const Arg unused = unused_argument(*launch.out.buffer);
  std::array<Arg, 8> args{launch.q.read(),
                          launch.k.read(),
                          launch.v.read(),
                          shape.has_mask_array() ? launch.mask.read() : unused,
                          shape.has_sinks ? launch.sinks.read() : unused,
                          launch.out.write()};
  dispatch_teams(encoder, pipeline, teams, args, parameters,
                 running_softmax_bytes * teams.grid.x * width, launch.work());
}

KernelDefinition define_attention(Dtype dtype, int width, bool aligned) {
  const std::string type = kernel_type(dtype);
  return {
      .label = fmt::format("attention_{}", name_of(dtype)),
      .header = "attention.h",
      .declarations =
          fmt::format("static_assert(sizeof(RunningSoftmax) == {}, \"\");", running_softmax_bytes),
      .arguments = {{Arg::Kind::Read, type, "q"},
                    {Arg::Kind::Read, type, "k"},
                    {Arg::Kind::Read, type, "v"},
                    {Arg::Kind::Read, "uint8", "mask"},
                    {Arg::Kind::Read, "float", "sinks"},
                    {Arg::Kind::Write, type, "out"},
                    {Arg::Kind::Write, "RunningSoftmax", "partials"},
                    {Arg::Kind::Inline, "AttentionLaunch", "launch"}},
      .shared_type = fmt::format("TeamMemory<{}>",
                                 most_threads / warp_threads * width * running_softmax_bytes),
      .max_threads = most_threads,
      .call = fmt::format(
          "attention<{}, {}, {}>(context, memory, q, k, v, mask, sinks, out, partials, launch, at)",
          type, width, aligned),
      .setup = "const QueryPlace at = place_of_query(context, launch)",
      .prefetch = "prefetch_keys(context, k, v, launch.sizes, at)"};
}

}  // namespace ferrule::detail
