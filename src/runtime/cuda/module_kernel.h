// A compiled kernel, loaded into a context.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "ferrule/pipeline.h"
#include "runtime/compile/kernel.h"
#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

/// Note [Dependent launch]
/// From sm_90 on, a kernel can be started while the one before it still runs, which hides most of
/// the gap between short kernels. It must then wait for that one before it writes, and before it
/// reads what is not settled (see `Location`). Source that has this line promises so for the entry
/// point `name`.
inline std::string dependent_launch_promise(const std::string& name) {
  return "// ferrule: " + name + " first waits for the kernel before it.\n";
}

/// Source that has this line in place of that one gets a cooperative launch: all the threadgroups
/// of the entry point run at once, or else the launch fails.
inline std::string cooperative_launch_request(const std::string& name) {
  return "// ferrule: the threadgroups of " + name + " wait for one another.\n";
}

/// In source, this and then a number give the entry point that much dynamic shared memory.
inline std::string shared_memory_request(const std::string& name) {
  return "// ferrule: bytes of dynamic shared memory for " + name + ": ";
}

enum class Start : std::uint8_t { AfterPredecessor, Early, Cooperative };

using ModuleHandle = std::shared_ptr<CUmod_st>;

class ModuleKernel final : public Kernel {
 public:
  using Parameters = std::array<void*, max_arguments>;

  ModuleKernel(std::string name, KernelTraits traits, ModuleHandle module, CUfunction function,
               std::uint32_t shared_bytes, Start start);

  void launch(const Launch& launch, void* native_queue) const override;
  /// It points into `parameters`, and they into the launch.
  CUDA_KERNEL_NODE_PARAMS node_for(const Launch& launch, Parameters& parameters) const;
  [[nodiscard]] Start start() const { return start_; }

 private:
  ModuleHandle module_;
  CUfunction function_;
  std::uint32_t shared_bytes_;
  Start start_;
};

/// From PTX or a cubin. Each launch gets that much dynamic shared memory. Throws PipelineError.
Pipeline load_pipeline(CUcontext context, DeviceId device, const std::string& name,
                       const std::string& image, std::uint32_t shared_bytes, Start start);

/// Throws PipelineError.
Pipeline build_pipeline(CUcontext context, DeviceId device, int generation, const std::string& name,
                        const std::string& source);

}  // namespace ferrule::detail::cuda
