// A tensor map holds an address. So that a recorded launch can be given other buffers, the maps are
// made only as it runs, from its arguments.
#include "kernels/gpu/cuda/gemm/wgmma_gemm.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "kernels/gpu/cuda/wgmma_source.h"
#include "kernels/gpu/gemm/gemm_parameters.device.h"
#include "kernels/gpu/quantized/code_blocks.h"
#include "kernels/gpu/reduce/teams.h"
#include "runtime/compile/kernel.h"
#include "runtime/cuda/tensor_map.h"

namespace ferrule::detail::cuda {
namespace {

constexpr std::size_t most_shared_bytes = 227 * kibibyte;
constexpr std::size_t most_stages = 8;
/// Of the kernel's tensor maps, after a and b.
constexpr std::size_t maps_argument = 2;

/// With no elements for codes that are not aligned.
using MapShapes = std::array<BoxedTensor, 2>;

/// Of the blocks of `QuantizedWgmma`. Their lines are whole lines of the cache, unless they would
/// have more scales than a warp can hold.
struct CodeBlockSize {
  explicit CodeBlockSize(const QuantizedMatmulShape& shape) {
    const QuantizedFormat format = shape.format;
    if (shape.across_groups) {
      lines = shader::wgmma_box;
    } else if (format.bits <= 4 && format.group_size >= (format.has_biases() ? 64 : 32)) {
      length = 256;
    }
  }

  std::uint32_t lines = 128;
  std::uint32_t length = 128;
};

bool has_aligned_codes(const GemmEncoding& gemm) {
  return gemm.problem.operands[1].alignment_bytes == 16;
}

/// A box brings the padding of a block's lines too.
BoxedTensor tensor_of_codes(const QuantizedMatmulShape& shape) {
  const CodeBlockSize block(shape);
  const std::uint64_t row_bytes = shape.row_bytes();
  const std::uint64_t rows = shape.rows();
  return {{row_bytes / 2, rows, static_cast<std::uint64_t>(shape.rights)},
          {row_bytes, rows * row_bytes},
          {block.length * shape.format.bits / 16 + 8, block.lines, 1},
          0};
}

BoxedTensor tensor_of(const GemmEncoding& gemm, int side) {
  if (side == 1 && gemm.launch().is_quantized() && has_aligned_codes(gemm))
    return tensor_of_codes(gemm.launch().stacked->shape);
  if (side == 1 && !gemm.maps(side)) return {};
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

std::string wgmma_struct(const GemmEncoding& gemm) {
  const auto& [a, b] = gemm.problem.operands;
  return fmt::format(
      "struct Wgmma {{\n{}}};\n",
      wgmma_function({gemm.problem.dtype, std::min<int>(gemm.choice.columns, shader::wgmma_width),
                      false, a.along_depth, b.along_depth}));
}

/// The types `Wgmma` and `Gemm`, and the bytes of the rings of blocks.
struct MainLoop {
  std::string declarations;
  std::size_t ring_bytes;
};

MainLoop dense_loop(const GemmEncoding& gemm, std::size_t room_bytes) {
  const GemmChoice& choice = gemm.choice;
  const std::size_t stage_bytes = std::size_t{2} * (choice.rows + choice.columns) * choice.depth;
  const std::size_t stages = std::min(most_stages, room_bytes / stage_bytes);
  return {fmt::format("{}using Gemm = WgmmaGemm<{}, {}, Wgmma, {}, {}, {}, {}, {}, {}, {}>;\n",
                      wgmma_struct(gemm), kernel_type(gemm.problem.dtype),
                      kernel_type(gemm.handed_dtype()), gemm.problem.operands[0].along_depth,
                      gemm.problem.operands[1].along_depth, gemm.maps(0), choice.rows,
                      choice.columns, stages, choice.cluster),
          stages * stage_bytes};
}

MainLoop quantized_loop(const GemmEncoding& gemm, std::size_t room_bytes) {
  const GemmChoice& choice = gemm.choice;
  const QuantizedMatmulShape& shape = gemm.launch().stacked->shape;
  const CodeBlockSize block(shape);
  const std::size_t code_bytes =
      round_up(code_block_bytes(shape.format, block.lines, block.length), 128);
  const std::size_t stage_bytes = std::size_t{2} * choice.rows * shader::wgmma_box;
  const std::size_t stages =
      std::min(most_stages, shape.across_groups ? room_bytes / (stage_bytes + code_bytes)
                                                : (room_bytes - 2 * code_bytes) / stage_bytes);
  const std::size_t code_stages =
      std::min(stages, (room_bytes - stages * stage_bytes) / code_bytes);

  const int fewest_rows = choice.rows == 64         ? 32
                          : gemm.problem.has_groups ? std::max(choice.rows - 128, 64)
                                                    : choice.rows;
  std::set<int> widths;
  for (int rows = fewest_rows; rows <= choice.rows; rows += 32)
    widths.insert(rows > shader::wgmma_width ? rows / 2 : rows);
  std::string functions;
  for (const int width : widths) functions += wgmma_function({shape.dtype, width, true});
  return {
      fmt::format("struct Wgmma {{\n{}}};\n"
                  "using Gemm = QuantizedWgmma<{}, {}, Wgmma, {}, {}, {}, {}, {}, {}, {}, {}>;\n",
                  functions, code_format(shape.dtype, shape.format),
                  kernel_type(gemm.handed_dtype()), shape.across_groups, has_aligned_codes(gemm),
                  gemm.maps(0), choice.rows, fewest_rows, block.length, stages, code_stages),
      stages * stage_bytes + code_stages * code_bytes};
}

}  // namespace

KernelDefinition define_wgmma_gemm(const GemmEncoding& gemm) {
  const GemmChoice& choice = gemm.choice;
  const std::size_t staged_bytes =
      size_of(gemm.handed_dtype()) * choice.rows * (choice.columns + 8);
  const bool is_quantized = gemm.launch().is_quantized();
  MainLoop loop = (is_quantized ? quantized_loop : dense_loop)(
      gemm, most_shared_bytes - kibibyte - staged_bytes);
  KernelDefinition definition = gemm.define("wgmma_gemm");
  if (is_quantized) definition.header = "quantized_wgmma.h";
  definition.declarations = std::move(loop.declarations);
  definition.arguments.insert(definition.arguments.begin() + maps_argument,
                              {Arg::Kind::Inline, "TensorMaps", "maps"});
  definition.max_threads = shader::wgmma_threads;
  definition.resident_groups = 1;
  definition.dynamic_shared_bytes = round_up(loop.ring_bytes + staged_bytes, kibibyte) + kibibyte;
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
