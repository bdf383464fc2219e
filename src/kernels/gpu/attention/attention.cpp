// Launches the kernels of attention.device.h.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/sizes.h"
#include "kernels/gpu/kernels.h"
#include "kernels/launches/attention.h"

namespace ferrule::detail {

namespace {

constexpr std::int64_t lanes = 8;
constexpr std::int64_t most_threads = 512;
constexpr std::size_t online_softmax_bytes = 48;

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

void append_parameters(ParameterBlock& parameters, const AttentionLaunch& launch,
                       shader::Split split) {
  const AttentionShape& shape = launch.shape;
  const auto& [q, k, v, mask, cotangent, is_aligned, has_logsumexp] = launch.layout;
  const std::int64_t group = shape.query_heads / shape.key_heads;
  parameters.append(
      shader::AttentionParameters{.split = split,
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
}

/// With room for two more arguments.
std::array<Arg, 8> buffers_of(const AttentionLaunch& launch) {
  const Arg unused = unused_argument(*launch.out.buffer);
  return {launch.q.read(),
          launch.k.read(),
          launch.v.read(),
          launch.shape.has_mask_array() ? launch.mask.read() : unused,
          launch.shape.has_sinks ? launch.sinks.read() : unused,
          launch.out.write()};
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

// Every query reads all its keys, so a long prefill is better served by GEMMs.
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

  ParameterBlock parameters;
  append_parameters(parameters, launch, teams.split);
  std::array args = buffers_of(launch);
  dispatch_teams(encoder, pipeline, teams, args, parameters,
                 online_softmax_bytes * teams.grid.x * width, launch.work());
}

void encode_attention_repair(Encoder& encoder, const PipelineTable& table,
                             const AttentionLaunch& launch) {
  const AttentionShape& shape = launch.shape;
  const std::int64_t elements = shape.rows() * shape.value_size;
  ParameterBlock parameters;
  append_parameters(parameters, launch, {shape.keys, 1, shader::Phase::Whole});
  std::array args = buffers_of(launch);
  args[6] = parameters.arg();
  encoder.commands().dispatch(
      table.get(encoder, variant_key(shape.dtype),
                [&] { return define_attention_repair(shape.dtype); }),
      make_size(ceil_div<std::int64_t>(elements, shader::attention_repair_size)),
      make_size(warp_threads), std::span(args).first(7), {elements * size_of(shape.dtype), 0});
}

std::vector<KernelArgument> attention_arguments(Dtype dtype,
                                                std::initializer_list<KernelArgument> last) {
  const std::string type = kernel_type(dtype);
  std::vector<KernelArgument> arguments{
      {Arg::Kind::Read, type, "q"},        {Arg::Kind::Read, type, "k"},
      {Arg::Kind::Read, type, "v"},        {Arg::Kind::Read, "uint8", "mask"},
      {Arg::Kind::Read, "float", "sinks"}, {Arg::Kind::Write, type, "out"}};
  arguments.insert(arguments.end(), last);
  return arguments;
}

KernelDefinition define_attention_repair(Dtype dtype) {
  return {
      .label = fmt::format("attention_repair_{}", name_of(dtype)),
      .header = "attention.h",
      .arguments = attention_arguments(dtype, {{Arg::Kind::Inline, "AttentionLaunch", "launch"}}),
      .max_threads = warp_threads,
      .call = "repair_attention(context, memory, q, k, v, mask, sinks, out, launch)"};
}

KernelDefinition define_attention(Dtype dtype, int width, bool aligned) {
  const std::string type = kernel_type(dtype);
  return {
      .label = fmt::format("attention_{}", name_of(dtype)),
      .header = "attention.h",
      .declarations =
          fmt::format("static_assert(sizeof(OnlineSoftmax) == {}, \"\");", online_softmax_bytes),
      .arguments = attention_arguments(dtype, {{Arg::Kind::Write, "OnlineSoftmax", "partials"},
                                               {Arg::Kind::Inline, "AttentionLaunch", "launch"}}),
      .shared_type =
          fmt::format("TeamMemory<{}>", most_threads / warp_threads * width * online_softmax_bytes),
      .max_threads = most_threads,
      .call = fmt::format(
          "attention<{}, {}, {}>(context, memory, q, k, v, mask, sinks, out, partials, launch, at)",
          type, width, aligned),
      .setup = "const QueryPlace at = place_of_query(context, launch)",
      .prefetch = "prefetch_keys(context, k, v, launch.sizes, at)"};
}

}  // namespace ferrule::detail
