// Chooses a kernel for attention, and launches those of attention.device.h.
#include "kernels/gpu/attention/attention.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "base/sizes.h"
#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {

using shader::StepKind;

namespace {

constexpr std::int64_t lanes = 8;
constexpr std::int64_t repaired_elements = 2048;  ///< About so many for each threadgroup.

constexpr std::int64_t most_threads(int chunks) { return chunks > 1 ? 256 : 512; }
constexpr std::size_t online_softmax_bytes(int chunks) { return 16 + 32 * chunks; }

int chunks_for(const AttentionShape& shape) {
  return static_cast<int>(ceil_div(shape.head_size(), warp_threads * lanes));
}

/// A decoder's grid changes only once as its context grows, when that is first worth splitting.
TeamGrid plan_grid(const AttentionShape& shape, std::int64_t width, int compute_units) {
  const int chunks = chunks_for(shape);
  const std::int64_t keys = shape.reach();
  const std::int64_t keys_in_flight = chunks > 1 ? 1 : is_half(shape.dtype) ? 4 : 2;
  const std::int64_t threads = shape.rows() > 2 * compute_units ? 128 : most_threads(chunks);
  const std::int64_t members = shape.queries == 1 && shape.rows() <= 32 * compute_units
                                   ? std::min<std::int64_t>(threads / width, 64)
                                   : std::clamp(power_of_two_from(ceil_div(keys, keys_in_flight)),
                                                warp_threads / width, threads / width);
  // A second dispatch costs about as much as a few rounds of loads.
  const bool is_long = keys >= 6 * members * keys_in_flight;
  const std::int64_t room = compute_units * threads_per_unit / (shape.rows() * members * width);
  const auto parts = static_cast<int>(is_long ? std::clamp<std::int64_t>(room, 1, 64) : 1);
  return {make_size(shape.rows(), parts),
          make_size(width, members),
          {0, parts, parts > 1 ? shader::Phase::Parts : shader::Phase::Whole}};
}

StepKind kind_of(const AttentionShape& shape, int step) {
  if (shape.score.steps[step].op == ScoreOp::Scale) return StepKind::Scale;
  if (shape.score.steps[step].op == ScoreOp::Tanh) return StepKind::Tanh;
  const Dtype dtype = shape.array_of(step).dtype;
  return dtype == Dtype::Bool   ? StepKind::Mask
         : dtype == shape.dtype ? StepKind::Bias
                                : StepKind::WideBias;
}

class GpuAttention final : public AttentionKernel {
 public:
  explicit GpuAttention(const Device& device) {
    if (device.info().backend == Backend::Metal) {
      flash_attentions_.push_back(make_matrix_attention());
      return;
    }
    flash_attentions_.push_back(make_cudnn_attention(device));
    flash_attentions_.push_back(make_tensor_core_attention(device));
  }

  [[nodiscard]] bool takes(const AttentionShape& shape,
                           const AttentionLayout& layout) const override {
    // The kernels count positions and rows in 32 bits.
    if (shape.head_size() > max_head_size || std::max(shape.rows(), shape.keys) > INT32_MAX / 8)
      return false;
    // Every query reads all its keys, so a long prefill is better served by GEMMs.
    const bool is_short = shape.queries <= 16 || shape.queries * shape.keys <= 256 * 256;
    return flash_attention_for(shape, layout) != nullptr ||
           (layout.is_plain() && (shape.score.must_fuse || shape.queries <= 16 ||
                                  (is_short && !shape.score.is_literal)));
  }

  void encode(Encoder& encoder, const AttentionLaunch& launch) const override {
    const AttentionKernel* kernel = flash_attention_for(launch.shape, launch.layout);
    if (kernel == nullptr) return encode_by_query(encoder, launch);
    kernel->encode(encoder, launch);
    const AttentionShape& shape = launch.shape;
    const bool hides_keys =
        shape.score.hides_keys() &&
        (shape.queries > 1 || shape.score.window != 0 || !shape.score.steps.empty());
    // The tensor cores take a float32 in two parts, which makes a NaN of an infinity.
    if ((hides_keys || shape.dtype == Dtype::Float32) && !launch.layout.cotangent &&
        launch.out.buffer)
      encode_repair(encoder, launch);
  }

 private:
  [[nodiscard]] const AttentionKernel* flash_attention_for(const AttentionShape& shape,
                                                           const AttentionLayout& layout) const {
    for (const auto& kernel : flash_attentions_) {
      if (kernel->takes(shape, layout)) return kernel.get();
    }
    return nullptr;
  }

  static AttentionForm form_for(const AttentionLaunch& launch) {
    AttentionForm form = AttentionForm::of(launch.shape, launch.layout);
    Alignment of_result;
    of_result.include(launch.out);
    form.is_aligned &= of_result.bytes() == 16;
    return form;
  }

  void encode_by_query(Encoder& encoder, const AttentionLaunch& launch) const {
    const AttentionShape& shape = launch.shape;
    const AttentionForm form = form_for(launch);
    const int chunks = chunks_for(shape);
    const auto width = static_cast<int>(
        std::min(power_of_two_from(ceil_div(shape.head_size(), lanes)), warp_threads));
    const Pipeline& pipeline = by_query_.get(encoder, variant_key(width, chunks) << 32 | form.key(),
                                             [&] { return define_attention(form, width, chunks); });
    const TeamGrid teams = plan_grid(shape, width, encoder.device().info().compute_units);
    ParameterBlock parameters;
    parameters.append(teams.split);
    parameters.append(attention_parameters(shape, launch.layout));
    AttentionArguments args = attention_inputs(launch);
    for (int i = 0; i < 3; ++i) args.push_back(launch.out.write());
    dispatch_teams(encoder, pipeline, teams, args, parameters,
                   online_softmax_bytes(chunks) * teams.grid.x * width, launch.work());
  }

  /// See Note [Hidden keys].
  void encode_repair(Encoder& encoder, const AttentionLaunch& launch) const {
    const AttentionShape& shape = launch.shape;
    const AttentionForm form = form_for(launch);
    const int chunks = chunks_for(shape);
    const std::int64_t rows = ceil_div(repaired_elements, shape.value_size);
    ParameterBlock parameters;
    parameters.append(shader::Split{rows, 1, shader::Phase::Whole});
    parameters.append(attention_parameters(shape, launch.layout));
    AttentionArguments args = attention_inputs(launch);
    args.push_back(launch.out.write());
    args.push_back(parameters.arg());
    encoder.commands().dispatch(repairs_.get(encoder, variant_key(chunks) << 32 | form.key(),
                                             [&] { return define_attention_repair(form, chunks); }),
                                make_size(ceil_div(shape.rows(), rows)), make_size(warp_threads),
                                args, {shape.rows() * shape.value_size * size_of(shape.dtype), 0});
  }

  std::vector<std::unique_ptr<AttentionKernel>> flash_attentions_;  ///< The best first.
  PipelineTable by_query_;
  PipelineTable repairs_;
};

}  // namespace

std::unique_ptr<AttentionKernel> make_gpu_attention(const Device& device) {
  return std::make_unique<GpuAttention>(device);
}

AttentionForm AttentionForm::of(const AttentionShape& shape, const AttentionLayout& layout) {
  std::uint32_t steps = 0;
  for (int i = 0; i < shape.score.steps.count; ++i)
    steps |= static_cast<std::uint32_t>(kind_of(shape, i)) << 4 * i;
  return {shape.dtype, steps, shape.score.is_literal, shape.bits,
          layout.is_aligned && shape.key_size % lanes == 0 && shape.value_size % lanes == 0};
}

std::vector<StepKind> AttentionForm::array_kinds() const {
  std::vector<StepKind> kinds;
  for (std::uint32_t rest = steps; rest != 0; rest >>= 4) {
    if (const auto kind = static_cast<StepKind>(rest % 16); kind >= StepKind::Mask)
      kinds.push_back(kind);
  }
  return kinds;
}

std::uint64_t AttentionForm::key() const {
  std::uint64_t key = 0;
  for (std::uint32_t rest = steps; rest != 0; rest >>= 4) key = key * 6 + rest % 16;
  return (((key * 16 + static_cast<int>(dtype)) * 16 + bits) * 2 + is_literal) * 2 + is_aligned;
}

KernelDefinition AttentionForm::define(std::string_view name, std::string header,
                                       std::initializer_list<KernelArgument> others) const {
  const std::string type = kernel_type(dtype);
  const std::string stored = bits == 0 ? type : "uint32";
  std::vector<KernelArgument> arguments{{Arg::Kind::Read, type, "q"},
                                        {Arg::Kind::Read, stored, "k"},
                                        {Arg::Kind::Read, stored, "v"},
                                        {Arg::Kind::Read, "float", "sinks"}};
  const auto add = [&](std::size_t count, const std::string& element, std::string_view stem) {
    std::string list;
    for (std::size_t i = 0; i < count; ++i) {
      arguments.push_back({Arg::Kind::Read, element, fmt::format("{}{}", stem, i)});
      list += arguments.back().name + ", ";
    }
    return list;
  };
  const std::string arrays = add(array_kinds().size(), "uint8", "array");
  const std::string scales = add(bits == 0 ? 0 : 4, type, "scales");
  arguments.insert(arguments.end(), others);
  return {.label = fmt::format("{}_{}", name, name_of(dtype)),
          .header = std::move(header),
          .declarations = fmt::format("using Form = AttentionForm<{}, {:#x}U, {}, {}, {}>;\n", type,
                                      steps, is_literal, bits, is_aligned),
          .arguments = std::move(arguments),
          .call = {},
          .setup =
              fmt::format("const AttentionInputs<Form> inputs = {{q, k, v, sinks, {{{}}}, {{{}}}}}",
                          arrays, scales)};
}

AttentionArguments attention_inputs(const AttentionLaunch& launch) {
  const AttentionShape& shape = launch.shape;
  AttentionArguments args{
      launch.q.read(), launch.k.read(), launch.v.read(),
      shape.score.has_sinks ? launch.sinks.read() : unused_argument(*launch.q.buffer)};
  for (int i = 0; i < shape.score.steps.array_count(); ++i) args.push_back(launch.arrays[i].read());
  for (std::size_t i = 0; shape.bits != 0 && i < launch.scales.size(); ++i)
    args.push_back(launch.scales[i].read());
  return args;
}

shader::AttentionParameters attention_parameters(const AttentionShape& shape,
                                                 const AttentionLayout& layout) {
  const auto narrow = [](std::int64_t size) { return static_cast<int>(size); };
  shader::AttentionParameters sizes{
      .q = {layout.q[0], layout.q[1], layout.q[2]},
      .k = {layout.k[0], layout.k[1], layout.k[2]},
      .v = {layout.v[0], layout.v[1], layout.v[2]},
      .scales = {},
      .arrays = {},
      .values = {},
      .batch = narrow(shape.batch),
      .heads = narrow(shape.query_heads),
      .sharing = narrow(shape.sharing()),
      .queries = narrow(shape.queries),
      .keys = narrow(shape.keys),
      .key_size = narrow(shape.key_size),
      .value_size = narrow(shape.value_size),
      .behind = narrow(shape.behind()),
      .ahead = narrow(shape.ahead()),
      .group_shift = std::countr_zero(static_cast<unsigned>(shape.group_size)),
      .has_sinks = shape.score.has_sinks,
      .scale = shape.score.scale};
  for (std::size_t i = 0; i < layout.scales.size(); ++i)
    std::copy_n(layout.scales[i].begin(), 3, sizes.scales[i]);
  for (int i = 0; i < most_score_arrays; ++i) {
    std::ranges::copy(layout.arrays[i], sizes.arrays[i].strides);
    sizes.arrays[i].items = narrow(shape.arrays[i].items);
  }
  for (int i = 0; i < shape.score.steps.count; ++i) sizes.values[i] = shape.score.steps[i].value;
  return sizes;
}

KernelDefinition define_attention_repair(const AttentionForm& form, int chunks) {
  KernelDefinition definition = form.define("attention_repair", "attention.h",
                                            {{Arg::Kind::Write, kernel_type(form.dtype), "out"},
                                             {Arg::Kind::Inline, "AttentionLaunch", "launch"}});
  definition.max_threads = warp_threads;
  definition.call =
      fmt::format("repair_attention<{}>(context, memory, inputs, out, launch)", chunks);
  return definition;
}

KernelDefinition define_attention(const AttentionForm& form, int width, int chunks) {
  KernelDefinition definition = form.define("attention", "attention.h",
                                            {{Arg::Kind::Write, kernel_type(form.dtype), "out"},
                                             {Arg::Kind::Write, "Partial", "partials"},
                                             {Arg::Kind::Inline, "AttentionLaunch", "launch"}});
  definition.declarations +=
      fmt::format("using Partial = OnlineSoftmax<{}>;\nstatic_assert(sizeof(Partial) == {}, \"\");",
                  chunks, online_softmax_bytes(chunks));
  definition.shared_type = fmt::format(
      "TeamMemory<{}>", most_threads(chunks) / warp_threads * width * online_softmax_bytes(chunks));
  definition.max_threads = most_threads(chunks);
  definition.call =
      fmt::format("attention<{}>(context, memory, inputs, out, partials, launch, at)", width);
  definition.setup +=
      ";\n  const QueryPlace at = place_of_query<Form>(context.group_index().x, launch.sizes)";
  definition.prefetch = fmt::format("prefetch_keys<{}>(context, inputs, launch, at)", chunks);
  return definition;
}

}  // namespace ferrule::detail
