// Linear algebra on a GPU: by teams of threads, or by a back end's library.
#pragma once

#include <memory>
#include <string_view>

#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/launches/linalg.h"

namespace ferrule::detail {

/// It takes the problems of a batch one after another, each with the whole device.
class LinalgLibrary {
 public:
  virtual ~LinalgLibrary() = default;
  [[nodiscard]] virtual bool takes(const LinalgShape& shape) const = 0;
  virtual void encode(Encoder& encoder, const LinalgLaunch& launch) const = 0;
};
std::unique_ptr<LinalgLibrary> make_cusolver(const Device& device);

class LinalgKernels {
 public:
  explicit LinalgKernels(const Device& device);

  /// If not, the CPU is the quicker way, or the only one.
  [[nodiscard]] bool takes(const LinalgShape& shape) const { return choose(shape) != Way::None; }
  void encode(Encoder& encoder, const LinalgLaunch& launch) const;

 private:
  enum class Way : std::uint8_t { None, Teams, Library };
  [[nodiscard]] Way choose(const LinalgShape& shape) const;

  int compute_units_;
  std::unique_ptr<LinalgLibrary> library_;  ///< Null on Metal.
  PipelineTable teams_;
};

/// The kernel that `encode` runs for a shape that goes by teams.
KernelDefinition define_matrix_teams(const LinalgShape& shape);

/// The start of a kernel of matrix_teams.device.h: the arguments that make its `Problems`, and
/// `Routine`, whose `run` gives `expression` of `team` and `problem`.
KernelDefinition define_over_problems(std::string_view label, Dtype dtype,
                                      std::string_view expression);

}  // namespace ferrule::detail
