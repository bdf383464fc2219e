// A GEMM of our own on its way into a command buffer: all that its kernels have in common.
#pragma once

#include <array>
#include <string>

#include "kernels/gpu/gemm/gemm_choice.h"
#include "kernels/gpu/gemm/implicit_gemm.h"
#include "kernels/gpu/gemm/kernel_programs.h"
#include "kernels/launches/masked_matmul.h"
#include "kernels/launches/quantized_matmul.h"

namespace ferrule::detail {

/// A matrix of a (side 0) or of b, as lines of adjacent elements.
struct OperandLines {
  OperandLines(const MatmulLaunch& launch, int side);

  bool along_depth;
  std::int64_t count;
  std::int64_t length;
  std::int64_t lead;
};

struct GemmLaunch : MatmulLaunch {
  explicit GemmLaunch(const MatmulLaunch& plain) : MatmulLaunch(plain), out_lead(plain.n) {}
  /// As if the weights were dequantized. With indices, it is as `GroupTiles` wants it.
  explicit GemmLaunch(const QuantizedMatmulLaunch& given);
  explicit GemmLaunch(const MaskedMatmulLaunch& given) : GemmLaunch(given.matmul) {
    masked = &given;
  }
  explicit GemmLaunch(const ImplicitGemm& given) : GemmLaunch(given.matmul()) { implicit = &given; }

  MatrixOperand& matrix(int side) { return side == 0 ? a : b; }
  [[nodiscard]] bool has_groups() const { return stacked != nullptr && stacked->shape.has_indices; }
  [[nodiscard]] bool is_quantized() const {
    return stacked != nullptr && stacked->shape.format.has_scales();
  }

  std::int64_t out_lead;  ///< From a row of the product to the next.
  const QuantizedMatmulLaunch* stacked = nullptr;
  const MaskedMatmulLaunch* masked = nullptr;
  const ImplicitGemm* implicit = nullptr;
};

/// With no addresses, its operands count as aligned. It leaves out the library.
GemmProblem describe_gemm(const GemmLaunch& launch, const MatmulFusion& fusion);

/// What a device keeps of them.
struct GemmKernels {
  ProgramCache programs{1024};
  PipelineTable aids;
};

class GemmEncoding {
 public:
  /// It records the kernels that must run first.
  GemmEncoding(Encoder& encoder, const GemmKernels& kernels, const GemmLaunch& given,
               const MatmulFusion& fusion, const GemmProblem& problem, const GemmChoice& choice);

  /// With padded operands in place of the given ones.
  [[nodiscard]] const GemmLaunch& launch() const { return launch_; }
  /// Whether TMA fetches that operand.
  [[nodiscard]] bool maps(int side) const;
  /// Of its definition.
  [[nodiscard]] std::uint64_t key() const;
  /// Its first arguments are a and b. `call` has the arguments of a kernel's `run` from its sources
  /// to its tiles.
  [[nodiscard]] KernelDefinition define(std::string_view name) const;
  [[nodiscard]] SmallVector<Arg, max_arguments> arguments() const;
  [[nodiscard]] Dtype handed_dtype() const;
  [[nodiscard]] Work work() const;

  const GemmProblem& problem;
  const GemmChoice& choice;
  const std::int64_t row_tiles;  ///< Of a matrix, or the most that all groups may have.
  const std::int64_t column_tiles;
  const std::int64_t tile_count;
  const KernelPrograms programs;

 private:
  [[nodiscard]] int lanes_of(int side) const;
  [[nodiscard]] std::size_t held_bytes(const GemmLaunch& given) const;
  [[nodiscard]] Partition partition(const GemmLaunch& given) const;
  [[nodiscard]] std::string source(int side) const;
  [[nodiscard]] std::string tiles() const;
  void fill_parameters();

  GemmLaunch launch_;
  int axes_ = 1;
  ParameterBlock parameters_;
};

/// A `TiledGemm` whose core is that type, from the header of that name.
KernelDefinition define_with_core(const GemmEncoding& gemm, std::string_view name,
                                  std::string_view core);
/// For Fma and Mma.
KernelDefinition define_tiled_gemm(const GemmEncoding& gemm);
void encode_tiled_gemm(const GemmEncoding& gemm,
                       KernelDefinition (*define)(const GemmEncoding&) = define_tiled_gemm);

}  // namespace ferrule::detail
