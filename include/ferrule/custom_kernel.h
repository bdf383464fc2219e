// Kernels of one's own, given as the body of a function. docs/kernels.md has the conventions.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ferrule/custom_op.h"
#include "ferrule/function.h"

namespace ferrule::fast {

enum class KernelLanguage : std::uint8_t { Portable, Cuda, Metal };

struct KernelSource {
  KernelLanguage language = KernelLanguage::Portable;
  std::string name;
  std::vector<std::string> input_names;
  std::vector<std::string> output_names;
  std::string body;
  std::string header = {};
  std::string shared = {};         ///< Portable: the members of the threadgroup's `memory`.
  std::uint32_t shared_bytes = 0;  ///< Cuda: dynamic shared memory.
  bool atomic_outputs = false;     ///< Metal.
  /// Computes the same out of other ops. It runs on the CPU, and transforms take their rules from
  /// it.
  Function cpu = {};
  /// These come before those of `cpu`.
  CustomRules rules = {};
};

using TemplateArgument = std::pair<std::string, std::variant<bool, std::int64_t, Dtype>>;

struct KernelCall {
  Arrays inputs;
  std::vector<ArraySpec> outputs;
  Size3 grid;  ///< In threads.
  Size3 threadgroup;
  std::vector<TemplateArgument> template_arguments = {};
  std::optional<double> initial_value = {};  ///< Without one, the outputs start undefined.
};

/// Cheap to copy. It can be made where it cannot run.
class CustomKernel {
 public:
  /// Throws InvalidArgument unless the names are distinct identifiers.
  explicit CustomKernel(KernelSource source);

  /// Compiles now, for each new set of dtypes and template arguments, and runs when evaluated.
  /// Throws PipelineError with the compiler's message, or BackendError on a device that it is not
  /// for.
  Arrays operator()(const KernelCall& call, StreamOrDevice where = {}) const;
  /// All that is compiled for such a call.
  [[nodiscard]] std::string text(const KernelCall& call, Backend backend) const;

 private:
  std::shared_ptr<const KernelSource> source_;
};

/// Runs the entry point `name` of PTX or a cubin, which takes the inputs, the outputs and then the
/// scalars.
Arrays precompiled_cuda_kernel(
    const std::string& name, const std::string& image, const KernelCall& call,
    const std::vector<std::variant<bool, std::int32_t, float>>& scalars = {},
    std::uint32_t shared_bytes = 0, StreamOrDevice where = {});

}  // namespace ferrule::fast
