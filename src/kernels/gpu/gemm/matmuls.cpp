#include "kernels/gpu/gemm/matmuls.h"

#include <algorithm>

#include "ferrule/metal.h"
#include "kernels/gpu/gemm/backend.h"
#include "kernels/gpu/gemm/gemm_encoding.h"
#include "kernels/gpu/gemm/gemm_parameters.device.h"
#include "kernels/gpu/gemm/gemv.h"
#include "kernels/gpu/quantized/quantized_gemv.h"

namespace ferrule::detail {
namespace {

using Engine = GemmChoice::Engine;

constexpr std::size_t most_choices = 4096;

bool has_prologue(const MatmulFusion& fusion) { return fusion.prologues[0] || fusion.prologues[1]; }

/// Whether all that is fused is an addition, which a library may do.
bool only_adds(const MatmulLaunch& launch, const MatmulFusion& fusion) {
  if (!fusion.epilogue || fusion.stores_product || has_prologue(fusion) || !launch.batch.empty() ||
      launch.keeps_float32)
    return false;
  const std::vector<Instruction>& code = program_of(fusion.epilogue).code;
  return code.size() == 4 && code[0].opcode == Opcode::Load && code[1].opcode == Opcode::Load &&
         code[2].opcode == Opcode::Map && code[2].map_op == MapOp::Add;
}

/// For an epilogue that only adds. None unless that is a bias or a matrix, and the sum is dense.
Addend addend_of(const MatrixProgram& epilogue) {
  const Strides& dense = epilogue.operands[epilogue.slot].strides;
  const FusedOperand& other = epilogue.operands[1 - epilogue.slot];
  if (epilogue.operands.back().strides != dense) return {};
  if (other.strides == dense) return {Addend::Form::Matrix, other.data};
  if (other.strides == Strides{0, 1}) return {Addend::Form::Row, other.data};
  return {};
}

QuantizedMatmulLaunch without_addresses(const QuantizedMatmulShape& shape) {
  return {shape, {}, {}, {}, {}, {}, {}, {}};
}

/// So many rows of a, or columns of b, from `first` on.
GemmLaunch band_of(GemmLaunch launch, int side, std::int64_t first, std::int64_t size) {
  MatrixOperand& matrix = launch.matrix(side);
  std::int64_t& whole = side == 0 ? launch.m : launch.n;
  whole = std::min(size, whole - first);
  matrix.data = matrix.data + first * (side == 0 ? matrix.row_stride : matrix.column_stride) *
                                  size_of(launch.dtype);
  launch.out = launch.out + first * (side == 0 ? launch.out_lead : 1) * size_of(launch.out_dtype());
  return launch;
}

}  // namespace

class GpuMatmuls::Kernels {
 public:
  explicit Kernels(const Device& device)
      : info_(device.info()),
        backend_(info_.backend == Backend::Cuda ? make_cuda_gemm(device) : make_metal_gemm()) {}

  /// A part is taken if the matmul is then no slower than without it, with the part run apart.
  [[nodiscard]] bool takes(const MatmulLaunch& layout, const MatmulFusion& outline) const {
    if (!fits_in_a_kernel(outline)) return false;
    if (is_gemv(layout)) return outline.reduced == Reduced::Nothing && !has_prologue(outline);
    const GemmProblem problem = describe(layout, outline);
    if (problem.needs_whole_rows && outline.reduced != Reduced::EachRow) return false;
    MatmulFusion rest = outline;
    MatrixProgram part;
    std::int64_t elements = problem.batch * problem.m * problem.n;
    if (has_prologue(outline)) {
      const int side = outline.prologues[1] ? 1 : 0;
      part = std::exchange(rest.prologues[side], {});
      elements = problem.operands[side].matrices * (side == 0 ? layout.m : layout.n) * layout.k;
    } else {
      part = std::exchange(rest, {}).epilogue;
    }
    const int matrix_bits = 8 * size_of(has_prologue(outline) ? layout.dtype : layout.out_dtype());
    return choose(problem).cycles <= choose(describe(layout, rest)).cycles +
                                         cycles_apart(cost_of(program_of(part), part.slot),
                                                      matrix_bits, static_cast<double>(elements),
                                                      info_);
  }

  void encode(Encoder& encoder, const MatmulLaunch& launch, const MatmulFusion& fusion) const {
    if (is_gemv(launch)) return encode_gemv(encoder, gemv_, own_.programs, launch, fusion);
    const GemmProblem problem = describe(launch, fusion);
    if (problem.library_calls != 0 &&
        (backend_->prefers(launch) || choose(problem).engine == Engine::Library)) {
      if (call_library(encoder, launch, fusion)) return;
    }
    encode_own(encoder, GemmLaunch(launch), fusion);
  }

  void encode(Encoder& encoder, const MaskedMatmulLaunch& launch) const {
    encode_own(encoder, GemmLaunch(launch), {});
  }

  void encode(Encoder& encoder, const ConvolutionLaunch& launch) const {
    const ImplicitGemm implicit(launch);
    encode_own(encoder, GemmLaunch(implicit), {});
  }

  [[nodiscard]] bool takes(const QuantizedMatmulShape& shape) const {
    return suits_quantized_gemv(shape, info_) || suits_quantized_gemm(shape);
  }

  [[nodiscard]] bool takes(const QuantizedMatmulShape& shape, const MatmulFusion& outline) const {
    if (!fits_in_a_kernel(outline)) return false;
    if (!suits_quantized_gemm(shape)) return outline.reduced == Reduced::Nothing;
    if (outline.reduced != Reduced::Nothing &&
        (outline.reduced != Reduced::EachRow || shape.has_indices))
      return false;
    const QuantizedMatmulLaunch layout = without_addresses(shape);
    const ProgramCost cost = cost_of(program_of(outline.epilogue), outline.epilogue.slot);
    const auto elements = static_cast<double>(shape.pairs * shape.m * shape.n);
    return choose(describe_gemm(GemmLaunch(layout), outline)).cycles <=
           choose(describe_gemm(GemmLaunch(layout), {})).cycles +
               cycles_apart(cost, 8 * size_of(shape.dtype), elements, info_);
  }

  void encode(Encoder& encoder, const QuantizedMatmulLaunch& launch,
              const MatmulFusion& fusion) const {
    if (!suits_quantized_gemm(launch.shape))
      return encode_quantized_gemv(encoder, quantized_gemv_, own_.programs, launch, fusion);
    encode_own(encoder, GemmLaunch(launch), fusion);
  }

 private:
  [[nodiscard]] bool is_gemv(const MatmulLaunch& launch) const {
    return !backend_->prefers(launch) && suits_gemv(launch, info_);
  }

  [[nodiscard]] bool suits_quantized_gemm(const QuantizedMatmulShape& shape) const {
    // Below these the GEMV kernels are quicker. Measured on an H200.
    constexpr std::int64_t fewest_rows = 33;
    constexpr std::int64_t fewest_rows_in_group = 3;
    const std::int64_t rows = shape.pairs * shape.m;
    const bool is_cuda = info_.backend == Backend::Cuda;
    // A virtual machine's Metal has no generation, and no room for the blocks.
    if (info_.generation < (is_cuda ? 75 : 0) || shape.rights > shader::most_groups ||
        std::max({std::max(shape.pairs, shape.lefts) * shape.m, shape.n, shape.k}) >
            INT32_MAX / 2 ||
        shape.lefts * shape.m * shape.k / 8 > UINT32_MAX ||
        (shape.format.has_scales() && shape.row_length() % 32 != 0))
      return false;
    // Rows are gathered as lines along the depth, which one element does not make.
    if (shape.k == 1 || (rows < fewest_rows && suits_quantized_gemv(shape, info_))) return false;
    if (shape.has_indices)
      return shape.across_groups || shape.m >= fewest_rows ||
             rows >= fewest_rows_in_group * shape.rights;
    if (info_.generation == 90 && is_half(shape.dtype)) return true;
    // Only a plain matmul can use the Neural Accelerators.
    if (!is_cuda && metal::nax() != metal::NaxStatus::On) return true;
    // Without wgmma, and with very many rows, it is quicker to dequantize the weights first.
    const QuantizedMatmulLaunch layout = without_addresses(shape);
    const GemmLaunch launch(layout);
    const double unpacking = cycles_apart({8, shape.format.bits}, 8 * size_of(shape.dtype),
                                          static_cast<double>(shape.n * shape.k), info_);
    return choose(describe_gemm(launch, {})).cycles <=
           1.05 * (unpacking + choose(describe(launch, {})).cycles);
  }

  [[nodiscard]] GemmProblem describe(const MatmulLaunch& launch, const MatmulFusion& fusion) const {
    GemmProblem problem = describe_gemm(GemmLaunch(launch), fusion);
    const bool is_plain = !fusion.epilogue && !has_prologue(fusion);
    if (is_plain || only_adds(launch, fusion))
      problem.library_calls = backend_->calls_for(launch, !is_plain);
    return problem;
  }

  [[nodiscard]] GemmChoice choose(const GemmProblem& problem) const {
    return choices_.get(problem, [&] { return choose_gemm(problem, info_); });
  }

  bool call_library(Encoder& encoder, MatmulLaunch launch, const MatmulFusion& fusion) const {
    if (!fusion.epilogue) return backend_->encode(encoder, launch, {});
    const Addend addend = addend_of(fusion.epilogue);
    launch.out = fusion.epilogue.operands.back().data;
    return addend.form != Addend::Form::None && backend_->encode(encoder, launch, addend);
  }

  void encode_own(Encoder& encoder, const GemmLaunch& launch, const MatmulFusion& fusion) const {
    const GemmProblem problem = describe_gemm(launch, fusion);
    const GemmChoice choice = choose(problem);
    if (choice.engine == Engine::Wgmma && !has_room_for_padding(problem)) {
      const int side = band_size(problem, 0) != 0 ? 0 : 1;
      const std::int64_t size = band_size(problem, side);
      for (std::int64_t first = 0; first < (side == 0 ? launch.m : launch.n); first += size)
        encode_own(encoder, band_of(launch, side, first, size), fusion);
      return;
    }
    const GemmEncoding gemm(encoder, own_, launch, fusion, problem, choice);
    if (choice.engine >= Engine::Wgmma) return backend_->encode_wgmma(encoder, gemm);
    encode_tiled_gemm(gemm);
  }

  DeviceInfo info_;
  std::unique_ptr<GemmBackend> backend_;
  PipelineTable gemv_;
  PipelineTable quantized_gemv_;
  GemmKernels own_;
  RecentCache<GemmProblem, GemmChoice> choices_{most_choices};
};

GpuMatmuls::GpuMatmuls(const Device& device) : kernels_(std::make_unique<Kernels>(device)) {}
GpuMatmuls::~GpuMatmuls() = default;

bool GpuMatmuls::takes(const MatmulLaunch& layout, const MatmulFusion& outline) const {
  return kernels_->takes(layout, outline);
}

void GpuMatmuls::encode(Encoder& encoder, const MatmulLaunch& launch,
                        const MatmulFusion& fusion) const {
  kernels_->encode(encoder, launch, fusion);
}

void GpuMatmuls::encode(Encoder& encoder, const MaskedMatmulLaunch& launch) const {
  kernels_->encode(encoder, launch);
}

void GpuMatmuls::encode(Encoder& encoder, const ConvolutionLaunch& launch) const {
  kernels_->encode(encoder, launch);
}

bool GpuMatmuls::takes(const QuantizedMatmulShape& shape) const { return kernels_->takes(shape); }

bool GpuMatmuls::takes(const QuantizedMatmulShape& shape, const MatmulFusion& outline) const {
  return kernels_->takes(shape, outline);
}

void GpuMatmuls::encode(Encoder& encoder, const QuantizedMatmulLaunch& launch,
                        const MatmulFusion& fusion) const {
  kernels_->encode(encoder, launch, fusion);
}

}  // namespace ferrule::detail
