// A convolution as a GEMM, one of whose operands is the im2col matrix of its input.
#pragma once

#include <string>

#include "kernels/gpu/codegen/parameter_block.h"
#include "kernels/gpu/gemm/gemm_choice.h"
#include "kernels/launches/convolution.h"

namespace ferrule::detail {

/// The input's gradient is decomposed into forward passes, so this is whether those suit it.
bool suits_implicit_gemm(const ConvolutionShape& shape);

/// For the forward pass, or the weights' gradient.
class ImplicitGemm {
 public:
  explicit ImplicitGemm(const ConvolutionLaunch& launch);

  /// As if the im2col matrix were in memory, at the input's address.
  [[nodiscard]] MatmulLaunch matmul() const;
  /// Which operand that matrix is.
  [[nodiscard]] int side() const { return shape_.pass == ConvolutionPass::Forward ? 0 : 1; }
  /// Corrects what was found of it in `matmul`.
  void describe(GemmOperand& operand) const;
  /// How many spatial axes the kernel walks.
  [[nodiscard]] int rank() const;
  /// For a kernel that has `parameters` as its argument `patches`.
  [[nodiscard]] std::string source(const GemmOperand& operand, int lanes) const;
  [[nodiscard]] Arg parameters() const { return parameters_.arg(); }
  [[nodiscard]] Work work() const { return launch_.work(); }

 private:
  const ConvolutionLaunch& launch_;
  const ConvolutionShape& shape_;
  ParameterBlock parameters_;
};

}  // namespace ferrule::detail
