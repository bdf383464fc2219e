#include "kernels/gpu/gemm/matmuls.h"

#include <algorithm>

#include "kernels/gpu/gemm/backend.h"
#include "kernels/gpu/gemm/gemv.h"
#include "kernels/gpu/gemm/tiled_gemm.h"
#include "kernels/gpu/quantized/quantized_gemv.h"

namespace ferrule::detail {
namespace {

using Engine = GemmChoice::Engine;

constexpr std::size_t most_programs = 1024;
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

/// As if the weights were dequantized, and transposed by their strides.
MatmulLaunch as_matmul(const QuantizedMatmulLaunch& launch) {
  const QuantizedMatmulShape& shape = launch.shape;
  return {shape.dtype,
          {},
          shape.m,
          shape.n,
          shape.k,
          {launch.x, shape.k, 1, {}},
          {launch.weights, 1, shape.k, {}},
          launch.out};
}

GemmProblem describe_quantized(const MatmulLaunch& launch, QuantizedFormat format,
                               const MatmulFusion& fusion) {
  GemmProblem problem = describe_gemm(launch, fusion);
  GemmOperand& weights = problem.operands[1];
  weights.source = GemmOperand::Source::Quantized;
  weights.suits_tma = false;
  weights.cost = {4, format.bits + 1};
  return problem;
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
    if (is_gemv(launch)) return encode_gemv(encoder, gemv_, programs_, launch, fusion);
    GemmProblem problem = describe(launch, fusion);
    if (problem.library_calls != 0 &&
        (backend_->prefers(launch) || choose(problem).engine == Engine::Library)) {
      if (call_library(encoder, launch, fusion)) return;
    }
    problem.library_calls = 0;
    encode_own(encoder, launch, fusion, problem, nullptr);
  }

  [[nodiscard]] bool takes(const QuantizedMatmulShape& shape) const {
    return suits_quantized_gemv(shape, info_) || suits_quantized_gemm(shape);
  }

  [[nodiscard]] bool takes(const QuantizedMatmulShape& shape, const MatmulFusion& outline) const {
    if (!fits_in_a_kernel(outline)) return false;
    if (!suits_quantized_gemm(shape)) return outline.reduced == Reduced::Nothing;
    const MatmulLaunch layout = as_matmul({shape, {}, {}, {}, {}, {}, {}, {}});
    const GemmProblem problem = describe_quantized(layout, shape.format, outline);
    const ProgramCost cost = cost_of(program_of(outline.epilogue), outline.epilogue.slot);
    return !problem.needs_whole_rows &&
           choose(problem).cycles <=
               choose(describe_quantized(layout, shape.format, {})).cycles +
                   cycles_apart(cost, 16, static_cast<double>(shape.m * shape.n), info_);
  }

  void encode(Encoder& encoder, const QuantizedMatmulLaunch& launch,
              const MatmulFusion& fusion) const {
    if (!suits_quantized_gemm(launch.shape))
      return encode_quantized_gemv(encoder, quantized_gemv_, programs_, launch, fusion);
    const MatmulLaunch matmul = as_matmul(launch);
    encode_own(encoder, matmul, fusion, describe_quantized(matmul, launch.shape.format, fusion),
               &launch);
  }

 private:
  [[nodiscard]] bool is_gemv(const MatmulLaunch& launch) const {
    return !backend_->prefers(launch) && suits_gemv(launch, info_);
  }

  [[nodiscard]] bool suits_quantized_gemm(const QuantizedMatmulShape& shape) const {
    return shape.m < 0;
  }

  [[nodiscard]] GemmProblem describe(const MatmulLaunch& launch, const MatmulFusion& fusion) const {
    GemmProblem problem = describe_gemm(launch, fusion);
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

  void encode_own(Encoder& encoder, const MatmulLaunch& launch, const MatmulFusion& fusion,
                  const GemmProblem& problem, const QuantizedMatmulLaunch* quantized) const {
    const GemmChoice choice = choose(problem);
    const GemmEncoding gemm(encoder, programs_, launch, fusion, problem, choice, quantized);
    if (choice.engine == Engine::Wgmma) return backend_->encode_wgmma(encoder, gemm);
    encode_tiled_gemm(gemm);
  }

  DeviceInfo info_;
  std::unique_ptr<GemmBackend> backend_;
  PipelineTable gemv_;
  PipelineTable quantized_gemv_;
  ProgramCache programs_{most_programs};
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

bool GpuMatmuls::takes(const QuantizedMatmulShape& shape) const { return kernels_->takes(shape); }

bool GpuMatmuls::takes(const QuantizedMatmulShape& shape, const MatmulFusion& outline) const {
  return kernels_->takes(shape, outline);
}

void GpuMatmuls::encode(Encoder& encoder, const QuantizedMatmulLaunch& launch,
                        const MatmulFusion& fusion) const {
  kernels_->encode(encoder, launch, fusion);
}

}  // namespace ferrule::detail
