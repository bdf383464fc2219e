// A tensor map holds an address. So that a recorded launch can be given other buffers, the maps are
// made only as it runs, from its arguments.
#include "kernels/gpu/cuda/gemm/wgmma_gemm.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "kernels/gpu/gemm/gemm_parameters.device.h"
#include "kernels/gpu/reduce/teams.h"
#include "runtime/compile/kernel.h"
#include "runtime/cuda/tensor_map.h"

namespace ferrule::detail::cuda {
namespace {

constexpr std::size_t most_shared_bytes = 227 * kibibyte;
constexpr std::size_t most_stages = 8;
/// A block uses a small part of each cache line of weights and scales, so L1 must keep its share.
constexpr std::size_t most_quantized_stages = 4;
/// Of the kernel's tensor maps, after a and b.
constexpr std::size_t maps_argument = 2;

/// With no elements for an operand that has a source.
using MapShapes = std::array<SwizzledTensor, 2>;

SwizzledTensor tensor_of(const GemmEncoding& gemm, int side) {
  if (!gemm.maps(side)) return {};
  const MatmulLaunch& launch = gemm.launch();
  const OperandLines lines(launch, side);
  std::uint64_t reach = 0;
  for (std::size_t axis = 0; axis < launch.batch.size(); ++axis)
    reach += (launch.batch[axis] - 1) * (side == 0 ? launch.a : launch.b).batch_strides[axis];
  return {{static_cast<std::uint64_t>(lines.length), static_cast<std::uint64_t>(lines.count),
           reach / 8 + 1},
          {static_cast<std::uint64_t>(2 * lines.lead), 16},
          {shader::wgmma_box, shader::wgmma_box, 1}};
}

Pipeline with_tensor_maps(const Pipeline& compiled) {
  const auto run = [compiled](const Launch& launch, void* stream) {
    const auto& shapes = launch.value<MapShapes>(maps_argument);
    std::array<CUtensorMap, 2> maps{};
    for (const int side : {0, 1}) {
      if (shapes[side].sizes[0] != 0)
        maps[side] = make_tensor_map(shapes[side], launch.args[side].address);
    }
    SmallVector<BoundArg, max_arguments> args(launch.args.begin(), launch.args.end());
    args[maps_argument] = {maps.data(), sizeof(maps), Arg::Kind::Inline};
    compiled.kernel()->launch(
        {compiled.kernel().get(), launch.grid, launch.group, args, launch.work}, stream);
  };
  KernelTraits traits = compiled.kernel()->traits();
  traits.parameter_sizes.reset();
  return function_pipeline(compiled.name(), std::move(traits), run);
}

/// The instruction names each of its registers.
std::string wgmma_struct(const GemmEncoding& gemm) {
  const int count = std::min<int>(gemm.choice.columns, shader::wgmma_width) / 2;
  std::vector<std::string> registers;
  std::vector<std::string> operands;
  for (int i = 0; i < count; ++i) {
    registers.push_back(fmt::format("%{}", i));
    operands.push_back(fmt::format("\"+f\"(sums[{}])", i));
  }
  return fmt::format(
      "struct Wgmma {{\n"
      "  static FERRULE_FUNCTION void run(float (&sums)[{0}], uint64 a, uint64 b, int adds) {{\n"
      "    asm volatile(\"{{.reg .pred p; setp.ne.b32 p, %{2}, 0; "
      "wgmma.mma_async.sync.aligned.m64n{3}k16.f32.{4}.{4} {{{5}}}, %{0}, %{1}, p, 1, 1, {6:d}, "
      "{7:d};}}\"\n"
      "        : {8} : \"l\"(a), \"l\"(b), \"r\"(adds));\n"
      "  }}\n}};\n",
      count, count + 1, count + 2, 2 * count, gemm.problem.dtype == Dtype::Float16 ? "f16" : "bf16",
      fmt::join(registers, ", "), !gemm.problem.operands[0].along_depth,
      !gemm.problem.operands[1].along_depth, fmt::join(operands, ", "));
}

}  // namespace

KernelDefinition define_wgmma_gemm(const GemmEncoding& gemm) {
  const GemmChoice& choice = gemm.choice;
  const std::size_t staged_bytes =
      size_of(gemm.handed_dtype()) * choice.rows * (choice.columns + 8);
  const std::size_t stage_bytes = std::size_t{2} * (choice.rows + choice.columns) * choice.depth;
  const std::size_t stages = std::min(gemm.maps(1) ? most_stages : most_quantized_stages,
                                      (most_shared_bytes - kibibyte - staged_bytes) / stage_bytes);
  KernelDefinition definition = gemm.define("wgmma_gemm");
  definition.declarations =
      wgmma_struct(gemm) +
      fmt::format("using Gemm = WgmmaGemm<{}, {}, Wgmma, {}, {}, {}, {}, {}, {}, {}, {}>;\n",
                  kernel_type(gemm.problem.dtype), kernel_type(gemm.handed_dtype()),
                  gemm.problem.operands[0].along_depth, gemm.problem.operands[1].along_depth,
                  gemm.maps(0), gemm.maps(1), choice.rows, choice.columns, stages, choice.cluster);
  definition.arguments.insert(definition.arguments.begin() + maps_argument,
                              {Arg::Kind::Inline, "TensorMaps", "maps"});
  definition.max_threads = shader::wgmma_threads;
  definition.resident_groups = 1;
  definition.dynamic_shared_bytes =
      round_up(stages * stage_bytes + staged_bytes, kibibyte) + kibibyte;
  definition.cluster_size = choice.cluster;
  definition.setup += "; Gemm::start(context, memory, maps)";
  definition.call =
      fmt::format("Gemm::run(context, memory, maps, {}, launch.sizes)", definition.call);
  return definition;
}

KernelDefinition define_bf16x6_gemm(const GemmEncoding& gemm) {
  const GemmChoice& choice = gemm.choice;
  KernelDefinition definition = define_with_core(
      gemm, "bf16x6_gemm",
      fmt::format("Bf16x6Core<Wgmma, {}, {}, {}>", choice.columns, choice.depth, choice.stages));
  definition.declarations.insert(0, wgmma_struct(gemm));
  definition.resident_groups = choice.stages == 1 ? 2 : 1;
  constexpr int terms = 3;
  definition.dynamic_shared_bytes =
      choice.stages * terms * (choice.rows + choice.columns) * shader::wgmma_box * 2;
  return definition;
}

void WgmmaGemm::encode(Encoder& encoder, const GemmEncoding& gemm) const {
  if (gemm.choice.engine == GemmChoice::Engine::Bf16x6)
    return encode_tiled_gemm(gemm, define_bf16x6_gemm);
  const Pipeline& compiled =
      gemm.programs.pipeline(gemm.key(), [&] { return define_wgmma_gemm(gemm); });
  // In a dry run it may be a stand-in, which is not worth keeping.
  const Pipeline pipeline =
      encoder.backlog() != nullptr
          ? with_tensor_maps(compiled)
          : launchers_.get(compiled.kernel().get(), [&] { return with_tensor_maps(compiled); });
  const MapShapes shapes{tensor_of(gemm, 0), tensor_of(gemm, 1)};
  SmallVector<Arg, max_arguments> args = gemm.arguments();
  args.insert(args.begin() + maps_argument, Arg::value(shapes));
  const int units = round_down(encoder.device().info().compute_units, gemm.choice.cluster);
  gemm.programs.record(pipeline, make_size(std::min<std::int64_t>(gemm.tile_count, units)),
                       make_size(shader::wgmma_threads), args, gemm.work());
}

}  // namespace ferrule::detail::cuda
