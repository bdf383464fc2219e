// Compiles a kernel of one's own, and runs it on an array as one more op of the lazy graph.
#include <ferrule/ferrule.h>

#include <cstdint>
#include <cstdlib>
#include <exception>
#include <iostream>
#include <span>
#include <string>

namespace fr = ferrule;

namespace {

constexpr const char* cuda_source = R"(
extern "C" __global__ void my_scale(const float* x, float* out, float factor,
                                    unsigned long long count) {
  const unsigned long long i = blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x;
  if (i < count) out[i] = factor * x[i];
}
)";

constexpr const char* metal_source = R"(
kernel void my_scale(device const float* x [[buffer(0)]], device float* out [[buffer(1)]],
                     constant float& factor [[buffer(2)]], constant ulong& count [[buffer(3)]],
                     uint i [[thread_position_in_grid]]) {
  if (i < count) out[i] = factor * x[i];
}
)";

/// The CPU has no compiler at run time, so it takes the library's kernel of the same signature.
fr::Pipeline scale_pipeline(const fr::Device& device) {
  const fr::Backend backend = device.info().backend;
  if (backend == fr::Backend::Cpu) return device.pipeline("scale_float32");
  const char* source = backend == fr::Backend::Cuda ? cuda_source : metal_source;
  return device.pipeline_from_source("my_scale", [source] { return std::string(source); });
}

fr::Array scale(const fr::Array& x, float factor) {
  const fr::Array operands[] = {fr::astype(x, fr::Dtype::Float32)};
  const fr::ArraySpec results[] = {{x.shape(), fr::Dtype::Float32}};
  const auto count = static_cast<std::uint64_t>(x.size());

  // This runs during eval, once the memory of the inputs and outputs is there.
  const auto record = [factor, count](const fr::Device& device, fr::CommandBuffer& commands,
                                      std::span<const fr::Arg> inputs,
                                      std::span<const fr::Arg> outputs) {
    constexpr std::uint32_t threads = 256;
    const auto groups = static_cast<std::uint32_t>((count + threads - 1) / threads);
    commands.dispatch(scale_pipeline(device), {groups}, {threads},
                      {inputs[0], outputs[0], fr::Arg::value(factor), fr::Arg::value(count)});
  };
  return fr::custom_op("scale", operands, results, record).front();
}

}  // namespace

int main() {
  try {
    const auto total = fr::sum(scale(fr::arange(1000) + 1, 0.5F)).item<float>();
    std::cout << "(1 + 2 + ... + 1000) / 2 = " << total << " on "
              << fr::Device::get(fr::default_device()).info().name << '\n';
    return total == 250250 ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
