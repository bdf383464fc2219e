// Convolutions and their gradients by cuDNN.
#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"
#include "base/sizes.h"
#include "ferrule/error.h"
#include "kernels/gpu/cuda/dnn_graph.h"
#include "kernels/gpu/cuda/library_calls.h"
#include "kernels/launches/convolution.h"
#include "runtime/compile/kernel.h"

namespace ferrule::detail::cuda {
namespace {

/// The library pads both ends of an axis alike, and counts in 32 bits.
bool suits_library(const ConvolutionShape& shape) {
  return shape.elements() <= INT32_MAX &&
         std::all_of(shape.axes.begin(), shape.axes.end(), [](const ConvolutionAxis& axis) {
           const std::int64_t spare = axis.input + 2 * axis.padding - axis.reach();
           return spare >= 0 && spare < axis.stride &&
                  std::max({axis.stride, axis.dilation, axis.reach()}) <= INT32_MAX;
         });
}

DnnPlan make_plan(const DnnHandle& handle, const ConvolutionShape& shape) {
  using enum DnnGraph::NumericalNote;
  // FFT and Winograd engines carry a NaN out of its windows. They cost digits too, and so do tensor
  // cores in float32.
  std::vector unwanted{DownConvertInputs, ReducedPrecisionReduction, Fft,
                       Winograd,          WinogradTile4x4,           WinogradTile6x6,
                       WinogradTile13x13, Nondeterministic};
  if (shape.dtype == Dtype::Float32) unwanted.push_back(TensorCores);
  DnnGraph graph;
  graph.convolve(shape);
  // The workspace counts against the memory limit, so it stays near the size of the operands.
  std::size_t most_bytes = 2 * shape.elements() * size_of(shape.dtype) + 16 * mebibyte;
  // cuDNN 9 has a Winograd engine for this pass that bears no such note. Its workspace gives it
  // away: it holds both operands transformed, at over twice their size.
  if (shape.pass == ConvolutionPass::WeightGradient && !is_half(shape.dtype)) {
    most_bytes = (element_count(shape.input_shape()) + element_count(shape.output_shape())) *
                 size_of(shape.dtype) * 3 / 2;
  }
  return std::move(graph).plan(handle, most_bytes, unwanted);
}

}  // namespace

std::optional<LibraryCall> prepare_convolution(const Device& device, DnnHandle& handle,
                                               const ConvolutionShape& shape) {
  if (!suits_library(shape)) return std::nullopt;
  std::shared_ptr<const DnnPlan> plan;
  try {
    if (Loaded<DnnApi>::find() == nullptr) throw BackendError(Loaded<DnnApi>::failure());
    const ContextScope scope(static_cast<CUcontext>(device.native_handle()));
    if (!handle) handle = make_dnn_handle(device);
    plan = std::make_shared<const DnnPlan>(make_plan(handle, shape));
  } catch (const BackendError& error) {
    debug_log(fmt::format("a convolution runs as im2col and GEMM: {}", error.what()));
    return std::nullopt;
  }
  const auto run = [plan](const Launch& launch, void* stream) {
    const std::array slots{launch.args[0].address, launch.args[1].address, launch.args[2].address};
    plan->run(static_cast<CUstream>(stream), slots,
              launch.args.size() > 3 ? launch.args[3].address : nullptr);
  };
  constexpr std::array names{"convolution", "convolution_input_gradient",
                             "convolution_weight_gradient"};
  return LibraryCall{
      function_pipeline(
          fmt::format("{}_{}", names[static_cast<std::size_t>(shape.pass)], name_of(shape.dtype)),
          {.device = device.id(), .only_enqueues = true}, run),
      plan->workspace_bytes()};
}

}  // namespace ferrule::detail::cuda
