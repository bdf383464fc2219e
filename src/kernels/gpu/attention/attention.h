// The launchers of the GPU's kernels for attention, and what they share.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/gpu/attention/attention_parameters.device.h"
#include "kernels/gpu/codegen/definition.h"
#include "kernels/launches/attention.h"

namespace ferrule::detail {

/// One way to run attention.
class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;
  [[nodiscard]] virtual bool takes(const AttentionShape& shape,
                                   const AttentionLayout& layout) const = 0;
  virtual void encode(Encoder& encoder, const AttentionLaunch& launch) const = 0;
};
/// The best of those that the device has, for each launch.
std::unique_ptr<AttentionKernel> make_gpu_attention(const Device& device);
std::unique_ptr<AttentionKernel> make_cudnn_attention(const Device& device);
std::unique_ptr<AttentionKernel> make_tensor_core_attention(const Device& device);
std::unique_ptr<AttentionKernel> make_matrix_attention();

/// As in scores.device.h.
struct AttentionForm {
  Dtype dtype = Dtype::Float32;
  std::uint32_t steps = 0;
  bool is_literal = false;
  int bits = 0;
  bool is_aligned = false;

  static AttentionForm of(const AttentionShape& shape, const AttentionLayout& layout);

  [[nodiscard]] std::vector<shader::StepKind> array_kinds() const;
  /// It takes 32 bits.
  [[nodiscard]] std::uint64_t key() const;
  /// With the arguments of `attention_inputs` and then these. Its code has the type `Form`, and
  /// `inputs`.
  [[nodiscard]] KernelDefinition define(std::string_view name, std::string header,
                                        std::initializer_list<KernelArgument> others) const;
};

using AttentionArguments = SmallVector<Arg, 20>;
AttentionArguments attention_inputs(const AttentionLaunch& launch);
shader::AttentionParameters attention_parameters(const AttentionShape& shape,
                                                 const AttentionLayout& layout);

/// `width` threads share a key, with `chunks` times 8 features each.
KernelDefinition define_attention(const AttentionForm& form, int width, int chunks);
KernelDefinition define_attention_repair(const AttentionForm& form, int chunks);

}  // namespace ferrule::detail
