// GEMM on Metal: launches the kernels of gemm.device.h and gemm_nax.device.h.
#include <fmt/format.h>

#include <limits>

#include "base/environment.h"
#include "ferrule/metal.h"
#include "kernels/gpu/codegen/parameter_block.h"
#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/gpu/gemm/backend.h"
#include "kernels/gpu/reduce/teams.h"
#include "kernels/launches/matmul.h"
#include "runtime/metal/gpu.h"

namespace ferrule::detail {
namespace {

using Tiles = SmallVector<WalkAxis<5>, 8>;

KernelDefinition define_gemm(std::string_view body, const MatmulLaunch& launch, int axes,
                             std::string shared_type, const std::string& template_arguments = "") {
  const std::string type = kernel_type(launch.dtype);
  return {
      .label = fmt::format("{}_{}", body, name_of(launch.dtype)),
      .header = fmt::format("{}.h", body),
      .arguments = {{Arg::Kind::Read, type, "a"},
                    {Arg::Kind::Read, type, "b"},
                    {Arg::Kind::Write, kernel_type(launch.out_dtype()), "out"},
                    {Arg::Kind::Inline, fmt::format("GemmLaunch<{}>", axes), "launch"}},
      .shared_type = std::move(shared_type),
      .max_threads = shader::gemm_threads,
      .call = fmt::format("{}{}(context, memory, a, b, out, launch)", body, template_arguments)};
}

Tiles cut_into_tiles(const MatmulLaunch& launch) {
  constexpr std::int64_t side = shader::gemm_side;
  Tiles tiles;
  tiles.push_back({ceil_div(launch.n, side), {0, 0, side, 0, side}});
  tiles.push_back({ceil_div(launch.m, side), {0, 0, side * launch.n, side, 0}});
  std::int64_t out_stride = launch.m * launch.n;
  for (std::size_t axis = launch.batch.size(); axis-- > 0; out_stride *= launch.batch[axis]) {
    tiles.push_back(
        {launch.batch[axis],
         {launch.a.batch_strides[axis], launch.b.batch_strides[axis], out_stride, 0, 0}});
  }
  return tiles;
}

bool is_transposed(const MatrixOperand& matrix, std::int64_t columns) {
  return matrix.column_stride != 1 || matrix.row_stride < columns;
}

/// float32 stays off the accelerators, which would not keep its precision.
bool suits_nax(const MatmulLaunch& launch) {
  const auto fits = [](const MatrixOperand& matrix, std::int64_t rows, std::int64_t columns) {
    return rows * matrix.row_stride + columns * matrix.column_stride <
           std::numeric_limits<std::int32_t>::max();
  };
  return is_half(launch.dtype) && fits(launch.a, launch.m, launch.k) &&
         fits(launch.b, launch.k, launch.n) &&
         ferrule::metal::nax() == ferrule::metal::NaxStatus::On;
}

class MetalGemm final : public GemmBackend {
 public:
  /// Unlike a vendor's library, it takes no time to choose a kernel.
  [[nodiscard]] bool prefers(const MatmulLaunch& launch) const override {
    return std::min(launch.m, launch.n) >= shader::gemm_side / 2;
  }

  [[nodiscard]] std::int64_t calls_for(const MatmulLaunch& layout, bool adds) const override {
    // A tile would be mostly padding.
    constexpr std::int64_t thinnest = 8;
    return !adds && std::min(layout.m, layout.n) >= thinnest &&
                   metal::the_gpu().has_matrix_instructions
               ? 1
               : 0;
  }

  bool encode(Encoder& encoder, const MatmulLaunch& launch,
              const Addend& /*addend*/) const override {
    const Tiles tiles = cut_into_tiles(launch);
    ParameterBlock parameters;
    parameters.append(shader::GemmParameters{launch.m, launch.n, launch.k, launch.a.row_stride,
                                             launch.a.column_stride, launch.b.row_stride,
                                             launch.b.column_stride});
    parameters.append_walk(tiles);
    encoder.commands().dispatch(
        choose_pipeline(encoder, launch, walk_capacity(tiles.size())),
        make_size(tiles[0].size * tiles[1].size * element_count(launch.batch)),
        make_size(shader::gemm_threads),
        {launch.a.data.read(), launch.b.data.read(), launch.out.write(), parameters.arg()},
        work_of(launch));
    return true;
  }

 private:
  const Pipeline& choose_pipeline(const Encoder& encoder, const MatmulLaunch& launch,
                                  int axes) const {
    if (suits_nax(launch)) {
      const bool transposed_a = is_transposed(launch.a, launch.k);
      const bool transposed_b = is_transposed(launch.b, launch.n);
      try {
        return nax_.get_now(
            encoder.device(),
            variant_key(launch.dtype, launch.keeps_float32, axes, transposed_a, transposed_b), [&] {
              return define_gemm("gemm_nax", launch, axes, "NothingShared",
                                 fmt::format("<{}, {}>", transposed_a, transposed_b));
            });
      } catch (const PipelineError& error) {
        metal::note_nax_pipeline_error();
        debug_log(std::string("the Neural Accelerators are off from now on: ") + error.what());
      }
    }
    return ordinary_.get(encoder, variant_key(launch.dtype, launch.keeps_float32, axes),
                         [&] { return define_gemm("gemm", launch, axes, "GemmMemory"); });
  }

  PipelineTable ordinary_;
  PipelineTable nax_;
};

}  // namespace

std::unique_ptr<GemmBackend> make_metal_gemm() { return std::make_unique<MetalGemm>(); }

}  // namespace ferrule::detail
