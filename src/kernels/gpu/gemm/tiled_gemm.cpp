// Launches the kernel of tiled_gemm.device.h.
#include <fmt/format.h>

#include <algorithm>

#include "ferrule/metal.h"
#include "kernels/gpu/gemm/gemm_encoding.h"
#include "kernels/gpu/gemm/gemm_parameters.device.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

using Engine = GemmChoice::Engine;

/// Every Mac's own GPU has the instructions, and a virtual one has no generation.
bool suits_matrix_core(const GemmChoice& choice) {
  const std::optional<DeviceInfo> info = metal::device_info();
  return info && info->generation && choice.rows >= 16 && choice.columns >= 32 &&
         choice.depth % (8 * choice.slices) == 0;
}

/// As `TiledGemm::Memory`, or a little more.
std::uint32_t shared_bytes(const GemmEncoding& gemm) {
  const GemmChoice& choice = gemm.choice;
  const bool is_mma = choice.engine == Engine::Mma;
  const std::size_t sum_bytes = std::max<std::size_t>(4, size_of(gemm.problem.dtype));
  std::size_t blocks = 0;
  for (const int side : {0, 1}) {
    const int size = side == 0 ? choice.rows : choice.columns;
    blocks += !is_mma                                   ? choice.depth * (size + 4) * sum_bytes
              : gemm.problem.operands[side].along_depth ? size * (choice.depth + 8) * 2
                                                        : choice.depth * (size + 8) * 2;
  }
  const std::size_t staged_bytes =
      is_mma && choice.slices == 1 ? size_of(gemm.handed_dtype()) : sum_bytes;
  return std::max(2 * blocks, staged_bytes * choice.slices * choice.rows *
                                  (choice.columns + (choice.columns < 32 ? 0 : 8)));
}

}  // namespace

KernelDefinition define_with_core(const GemmEncoding& gemm, std::string_view name,
                                  std::string_view core) {
  KernelDefinition definition = gemm.define(name);
  definition.declarations =
      fmt::format("using Gemm = TiledGemm<{}, {}, {}>;\n", core,
                  gemm.problem.operands[0].along_depth, gemm.problem.operands[1].along_depth);
  definition.max_threads = shader::gemm_tile_threads;
  definition.call = fmt::format("Gemm::run(context, memory, {}, launch.sizes)", definition.call);
  return definition;
}

KernelDefinition define_tiled_gemm(const GemmEncoding& gemm) {
  const GemmChoice& choice = gemm.choice;
  const bool is_mma = choice.engine == Engine::Mma;
  const std::string type = kernel_type(gemm.problem.dtype);
  const std::string sizes = fmt::format("{}, {}, {}", choice.rows, choice.columns, choice.depth);
  const std::string shares = fmt::format("{}, {}, {}", sizes, choice.down, choice.across);
  const std::string core =
      is_mma ? fmt::format("MmaCore<{}, {}, {}>", type, kernel_type(gemm.handed_dtype()), shares)
      : suits_matrix_core(choice) ? fmt::format("MatrixCore<{}>", sizes)
                                  : fmt::format("FmaCore<Wide<{}>, {}>", type, shares);
  KernelDefinition definition = define_with_core(gemm, is_mma ? "mma_gemm" : "tiled_gemm", core);
  definition.resident_groups = 2;
  if (shared_bytes(gemm) > 48 * kibibyte) definition.dynamic_shared_bytes = shared_bytes(gemm);
  return definition;
}

void encode_tiled_gemm(const GemmEncoding& gemm, KernelDefinition (*define)(const GemmEncoding&)) {
  gemm.programs.dispatch(
      gemm.key(), [&] { return define(gemm); }, make_size(gemm.tile_count),
      make_size(shader::gemm_tile_threads), gemm.arguments(), gemm.work());
}

}  // namespace ferrule::detail
