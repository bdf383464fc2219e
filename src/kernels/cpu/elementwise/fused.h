// A fused program as a kernel of the CPU, alone or inside another kernel.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "kernels/cpu/elementwise/job.h"
#include "kernels/launches/fused.h"
#include "runtime/compile/kernel.h"

namespace ferrule::detail::cpu {

class InterpretedKernel final : public FusedKernel {
 public:
  /// Runs a kernel with its own arguments, and calls on the program's job as it goes.
  using Anchor = void (*)(const Launch& launch, const FusedJob& job);

  explicit InterpretedKernel(const Program& program);

  [[nodiscard]] const CompiledProgram& program() const { return *program_; }
  void encode(Encoder& encoder, const FusedLaunch& launch) const override;

  struct AnchorLaunch {
    std::string_view name;
    Anchor run;
    std::span<const Arg> args;
    Work work;
    Location scratch = {};  ///< For the program, if its tiling needs any.
  };
  /// Records both as one dispatch. False if they have too many arguments for that. An operand with
  /// no buffer is left for the anchor to bind.
  bool encode_within(Encoder& encoder, const AnchorLaunch& anchor, const FusedLaunch& launch,
                     const Tiling& tiling) const;

 private:
  const Pipeline& pipeline_within(const AnchorLaunch& anchor) const;

  std::shared_ptr<const CompiledProgram> program_;
  Pipeline pipeline_;
  mutable std::mutex mutex_;
  mutable std::map<Anchor, Pipeline> anchored_;
};

}  // namespace ferrule::detail::cpu
