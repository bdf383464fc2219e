#include "kernels/cpu/support.h"

#include <memory>
#include <utility>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/targets.h"

#include <hwy/targets.h>

namespace ferrule::detail::cpu {

Pipeline host_pipeline(std::string name, std::function<void(const Launch&)> function) {
  return function_pipeline(
      std::move(name), KernelTraits{.device = DeviceId{}},
      [run = std::move(function)](const Launch& launch, void* /*native_queue*/) { run(launch); });
}

PipelinesByDtype::PipelinesByDtype(const std::string& name, void (*function)(const Launch&)) {
  for (const DtypeRow& row : dtype_table) {
    pipelines_.push_back(host_pipeline(name + "_" + std::string(row.name), function));
  }
}

std::byte* thread_workspace() {
  struct alignas(line_bytes) Block {
    std::array<std::byte, workspace_bytes> bytes;
  };
  // On the heap, so that threads which run no kernel pay nothing.
  thread_local const auto block = std::make_unique<Block>();
  return block->bytes.data();
}

#ifdef HWY_COMPILE_ONLY_STATIC
std::vector<std::int64_t> simd_targets() { return {HWY_STATIC_TARGET}; }
void select_simd_target(std::int64_t /*target*/) {}
#else
std::vector<std::int64_t> simd_targets() { return hwy::SupportedAndGeneratedTargets(); }

void select_simd_target(std::int64_t target) { hwy::SetSupportedTargetsForTest(target); }
#endif

}  // namespace ferrule::detail::cpu

std::unique_ptr<ferrule::detail::KernelSet> ferrule::detail::make_cpu_kernels() {
  return std::make_unique<cpu::CpuKernels>();
}
