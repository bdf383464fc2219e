// The GEMMs that the cost model picks for each kind of GPU compile, with their programs.
#include <doctest/doctest.h>

#include <string>

#include "gpu/needs.h"
#include "gpu/programs.h"
#include "kernels/gpu/cuda/flash_attention.h"
#include "kernels/gpu/cuda/gemm/wgmma_gemm.h"
#include "kernels/gpu/elementwise/fused_kernel.h"
#include "kernels/gpu/gemm/gemm_aids.h"
#include "runtime/compile/library.h"

namespace ferrule::detail::testing {
namespace {

using Engine = GemmChoice::Engine;

void check_compiles(const KernelDefinition& definition, int generation) {
  const std::string name = unique_name(definition);
  const std::string source =
      inline_gpu_headers(Backend::Cuda, kernel_source(Backend::Cuda, definition, name));
  CHECK(cuda::compile(name, source, generation).find(name) != std::string::npos);
}

/// The CPU's memory stands in for the GPU's, as nothing is launched.
void check_gemm(const GemmLaunch& launch, const MatmulFusion& fusion, int generation,
                Engine expected) {
  DeviceInfo device;
  device.backend = Backend::Cuda;
  device.generation = generation;
  device.compute_units = 132;
  const GemmProblem problem = describe_gemm(launch, fusion);
  const GemmChoice choice = choose_gemm(problem, device);
  REQUIRE(choice.engine == expected);
  Encoder encoder(Device::cpu());
  const GemmKernels kernels;
  const GemmEncoding gemm(encoder, kernels, launch, fusion, problem, choice);
  const auto define = expected == Engine::Wgmma ? cuda::define_wgmma_gemm : define_tiled_gemm;
  check_compiles(gemm.programs.with_programs(define(gemm)), generation);
}

TEST_CASE("gpu: GEMMs with epilogues and quantized weights compile" * needs_nvrtc()) {
  constexpr Dtype dtype = Dtype::BFloat16;
  constexpr std::int64_t size = 2048;
  const Buffer buffer = Device::cpu().alloc_private(256);
  const Location data{&buffer};

  ProgramBuilder builder;
  const auto gate = builder.map(MapOp::Sigmoid, dtype, builder.load(dtype));
  builder.store(builder.reduce(Opcode::ArgReduce, Dtype::UInt32, gate));
  const GpuFusedKernel kernel(builder.traits().program);
  const FusedOperand operands[] = {{{}, {size, 1}}, {data, {1, 0}}};
  const MatmulFusion fusion{{&kernel, 0, {size, size}, operands}, Reduced::EachRow};

  GemmLaunch plain(
      MatmulLaunch{dtype, {}, size, size, size, {data, size, 1, {}}, {data, size, 1, {}}, data});
  check_gemm(plain, fusion, 90, Engine::Wgmma);
  plain.a.row_stride += 1;
  check_gemm(plain, fusion, 80, Engine::Mma);
  check_gemm(plain, fusion, 75, Engine::Fma);

  const QuantizedMatmulLaunch weights{
      {dtype, {Coding::Affine, 4, 64}, false, 1, 1, 1, size, size, size},
      data,
      data,
      data,
      data,
      {},
      {},
      data};
  check_gemm(GemmLaunch(weights), {}, 90, Engine::Wgmma);
  check_gemm(GemmLaunch(weights), {}, 80, Engine::Mma);
  check_compiles(define_padding(4), 90);
  check_compiles(define_grouping(), 80);
}

TEST_CASE("gpu: attention by wgmma compiles" * needs_nvrtc()) {
  const AttentionForm every_step{Dtype::BFloat16, 0x54321, true, 0, true};
  const FlashTiling tiling{
      .key_features = 16, .value_features = 64, .tile = 32, .is_warpgroup = true};
  check_compiles(define_flash_attention(every_step, tiling, FlashPass::Forward), 90);
}

}  // namespace
}  // namespace ferrule::detail::testing
