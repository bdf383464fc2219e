// Launches the GEMMs of our own: `TiledGemm`, and on Hopper `WgmmaGemm`.
#pragma once

#include <string>

#include "kernels/gpu/gemm/gemm_choice.h"
#include "kernels/gpu/gemm/kernel_programs.h"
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

/// With no addresses, its operands count as aligned. It leaves out the library.
GemmProblem describe_gemm(const MatmulLaunch& launch, const MatmulFusion& fusion);

/// A GEMM on its way into a command buffer: all that the kernels have in common.
class GemmEncoding {
 public:
  /// With `quantized`, b is its weights, and `launch` has their sizes in elements.
  GemmEncoding(Encoder& encoder, const ProgramCache& cache, const MatmulLaunch& launch,
               const MatmulFusion& fusion, const GemmProblem& problem, const GemmChoice& choice,
               const QuantizedMatmulLaunch* quantized = nullptr);

  /// Of its definition.
  [[nodiscard]] std::uint64_t key() const;
  /// Its arguments are a, b, for quantized weights their scales and biases, and `launch`. `call`
  /// has the arguments of a kernel's `run` from its sources to its epilogue.
  [[nodiscard]] KernelDefinition define(std::string_view name) const;
  [[nodiscard]] SmallVector<Arg, max_arguments> arguments() const;
  /// The expression of its `BatchTiles`.
  [[nodiscard]] std::string tiles() const;
  [[nodiscard]] Dtype handed_dtype() const;
  [[nodiscard]] Work work() const;

  const MatmulLaunch& launch;
  const GemmProblem& problem;
  const GemmChoice& choice;
  const std::int64_t row_tiles;
  const std::int64_t column_tiles;
  const std::int64_t tile_count;
  const KernelPrograms programs;

 private:
  [[nodiscard]] int lanes_of(int side) const;
  [[nodiscard]] Partition partition() const;
  [[nodiscard]] std::string source(int side) const;
  [[nodiscard]] std::int64_t lead_of(int side) const;

  const QuantizedMatmulLaunch* quantized_;
  int axes_ = 1;
  ParameterBlock parameters_;
};

void encode_tiled_gemm(const GemmEncoding& gemm);

}  // namespace ferrule::detail
