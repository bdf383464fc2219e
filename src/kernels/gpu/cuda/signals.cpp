// Keeps the calls of cuDNN and cuFFT that are ready, and records them.
#include <fmt/format.h>

#include "base/recent_cache.h"
#include "kernels/gpu/conv/few_filters.h"
#include "kernels/gpu/cuda/library_calls.h"
#include "kernels/gpu/kernels.h"
#include "kernels/launches/convolution.h"
#include "kernels/launches/fft.h"

namespace ferrule::detail {
namespace {

using cuda::LibraryCall;

constexpr std::int64_t group_threads = 256;

/// The first layer of an image model has too few channels for the tensor cores. With im2col along
/// its last axis alone, the taps of a row become its channels. Any other shape stays as it is.
ConvolutionShape with_taps_as_channels(ConvolutionShape shape) {
  ConvolutionAxis& columns = shape.axes[2];
  // Measured on an H100: 21 channels are twice as fast when padded to 32 as to 24.
  const std::int64_t run = columns.taps * shape.channels;
  if (is_half(shape.dtype) && shape.channels <= 4 && shape.groups == 1 && columns.taps >= 3 &&
      columns.dilation == 1 && shape.pixels() >= 1 << 16 && shape.elements() <= INT32_MAX &&
      columns.reach() <= INT32_MAX / 8 && shape.pass != ConvolutionPass::InputGradient) {
    shape.channels = run <= 16 ? round_up(run, 8) : round_up(run, 32);
    columns = {.input = columns.output, .output = columns.output};
  }
  return shape;
}

/// Without tensor cores, the library's engines that repeat their results take 3 to 30 times as long
/// over these as the decomposition does. Measured on an H200.
bool is_slow_in_library(const ConvolutionShape& shape) {
  if (has_few_channels(shape)) return true;
  if (is_half(shape.dtype) || shape.groups > 1) return false;
  const std::int64_t phases = shape.count(&ConvolutionAxis::stride);
  if (phases > 1 && shape.count(&ConvolutionAxis::dilation) > 1) return true;
  if (shape.pass == ConvolutionPass::InputGradient)
    return phases > 1 && phases <= 16 && shape.axes[1].input == 1;
  return shape.pass == ConvolutionPass::WeightGradient && shape.channels == 1;
}

class CudaSignalKernels final : public SignalKernels {
 public:
  explicit CudaSignalKernels(Device device) : device_(std::move(device)) {}

  [[nodiscard]] bool has_convolution(const ConvolutionShape& shape) const override {
    return !is_slow_in_library(shape) && call_for(with_taps_as_channels(shape)).has_value();
  }
  [[nodiscard]] bool has_fft(const FftShape& shape) const override {
    return call_for(shape).has_value();
  }

  void convolution(Encoder& encoder, const ConvolutionLaunch& launch) const override {
    const ConvolutionShape& shape = launch.shape;
    const ConvolutionShape wide = with_taps_as_channels(shape);
    const LibraryCall call = call_for(wide).value();
    const auto run_library = [&](Location first, Location second, Location out,
                                 Location workspace) {
      SmallVector<Arg, 4> args{first.read(), second.read(), out.write()};
      if (call.workspace_bytes > 0) args.push_back(workspace.write());
      encoder.commands().dispatch(call.pipeline, {}, {}, args, launch.work());
    };
    if (wide == shape) {
      run_library(launch.input, launch.weights, launch.out,
                  call.workspace_bytes > 0 ? encoder.scratch(call.workspace_bytes) : Location{});
      if (is_half(shape.dtype) && shape.groups > 1 && shape.pass != ConvolutionPass::WeightGradient)
        repair_groups(encoder, launch);
      return;
    }
    const int inputs = narrow(element_count(wide.input_shape()));
    const int weights = narrow(element_count(wide.weights_shape()));
    const std::size_t input_bytes = round_up<std::size_t>(std::size_t{2} * inputs, 256);
    const std::size_t weight_bytes = round_up<std::size_t>(std::size_t{2} * weights, 256);
    const Location windows = encoder.scratch(input_bytes + weight_bytes + call.workspace_bytes);
    const Location padded = windows + input_bytes;
    const ConvolutionAxis& columns = shape.axes[2];
    const int channels = narrow(shape.channels);
    const int run = narrow(columns.taps) * channels;
    const int width = narrow(wide.channels);
    im2col(encoder, launch.input, windows,
           {inputs, narrow(columns.input) * channels, narrow(columns.output),
            narrow(columns.stride) * channels, narrow(columns.padding) * channels, run, width});
    if (shape.pass == ConvolutionPass::Forward) {
      im2col(encoder, launch.weights, padded, {weights, run, 1, 0, 0, run, width});
      return run_library(windows, padded, launch.out, padded + weight_bytes);
    }
    run_library(windows, launch.weights, padded, padded + weight_bytes);
    im2col(encoder, padded, launch.out, {weights / width * run, width, 1, 0, 0, run, run});
  }

  void fft(Encoder& encoder, const FftLaunch& launch) const override {
    const FftShape& shape = launch.shape;
    const LibraryCall call = call_for(shape).value();
    const std::int64_t copied =
        shape.kind == FftKind::RealInverse ? shape.outer * (shape.lengths[0] / 2 + 1) : 0;
    const std::size_t copy_bytes = round_up(copied * size_of(Dtype::Complex64), 256);
    const Location scratch = copy_bytes + call.workspace_bytes > 0
                                 ? encoder.scratch(copy_bytes + call.workspace_bytes)
                                 : Location{};
    if (copied > 0) {
      encoder.commands().dispatch(copies_.get(encoder, 0, define_spectrum_copy),
                                  make_size(ceil_div(copied, group_threads)),
                                  make_size(group_threads),
                                  {launch.input.read(), scratch.write(), Arg::value(copied),
                                   Arg::value(shape.lengths[0]), Arg::value(launch.layout.scale)},
                                  {2 * copy_bytes, 0});
    }
    SmallVector<Arg, 3> args{copied > 0 ? scratch.write() : launch.input.read(),
                             launch.out.write()};
    if (call.workspace_bytes > 0) args.push_back((scratch + copy_bytes).write());
    encoder.commands().dispatch(call.pipeline, {}, {}, args, launch.work());
  }

 private:
  static int narrow(std::int64_t size) { return static_cast<int>(size); }

  void im2col(Encoder& encoder, Location from, Location to,
              const shader::Im2colParameters& sizes) const {
    const int lanes = sizes.width % 8 == 0 ? 8 : 1;
    encoder.commands().dispatch(
        im2cols_.get(encoder, lanes, [&] { return define_im2col(lanes); }),
        make_size(ceil_div<std::int64_t>(sizes.count / lanes, group_threads)),
        make_size(group_threads), {from.read(), to.write(), Arg::value(sizes)},
        {std::uint64_t{2} * sizes.count, 0});
  }

  void repair_groups(Encoder& encoder, const ConvolutionLaunch& launch) const {
    const ConvolutionShape& shape = launch.shape;
    const auto sizes = window_parameters(shape, element_count(shape.result_shape()));
    encoder.commands().dispatch(
        repairs_.get(encoder, variant_key(shape.dtype),
                     [&] { return define_group_repair(shape.dtype); }),
        make_size(ceil_div<std::int64_t>(sizes.count, 8 * group_threads)), make_size(group_threads),
        {launch.input.read(), launch.weights.read(), launch.out.write(), Arg::value(sizes)},
        {std::uint64_t{2} * sizes.count, 0});
  }

  std::optional<LibraryCall> call_for(const ConvolutionShape& shape) const {
    return convolutions_.get(shape,
                             [&] { return cuda::prepare_convolution(device_, handle_, shape); });
  }
  std::optional<LibraryCall> call_for(const FftShape& shape) const {
    return transforms_.get(shape, [&] { return cuda::prepare_fft(device_, shape); });
  }

  Device device_;
  RecentCache<ConvolutionShape, std::optional<LibraryCall>> convolutions_{512};
  mutable cuda::DnnHandle handle_;  ///< Made under the lock of `convolutions_`.
  /// Few, as each plan holds tables on the device that no statistic sees.
  RecentCache<FftShape, std::optional<LibraryCall>> transforms_{32};
  PipelineTable im2cols_;
  PipelineTable repairs_;
  PipelineTable copies_;
};

}  // namespace

std::unique_ptr<SignalKernels> make_cuda_signal_kernels(const Device& device) {
  return std::make_unique<CudaSignalKernels>(device);
}

KernelDefinition define_im2col(int lanes) {
  return {.label = "im2col",
          .header = "convolution_aids.h",
          .arguments = {{Arg::Kind::Read, "uint16", "input"},
                        {Arg::Kind::Write, "uint16", "out"},
                        {Arg::Kind::Inline, "Im2colParameters", "sizes"}},
          .max_threads = group_threads,
          .call = fmt::format("im2col<{}>(context, memory, input, out, sizes)", lanes)};
}

KernelDefinition define_group_repair(Dtype dtype) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("repair_groups_{}", name_of(dtype)),
          .header = "convolution_aids.h",
          .arguments = {{Arg::Kind::Read, type, "source"},
                        {Arg::Kind::Read, type, "weights"},
                        {Arg::Kind::Write, type, "out"},
                        {Arg::Kind::Inline, "GroupedConvolutionParameters", "sizes"}},
          .max_threads = group_threads,
          .call = "repair_groups(context, memory, source, weights, out, sizes)"};
}

KernelDefinition define_spectrum_copy() {
  return {.label = "copy_spectra",
          .header = "spectra.h",
          .arguments = {{Arg::Kind::Read, "Complex64", "input"},
                        {Arg::Kind::Write, "Complex64", "out"},
                        {Arg::Kind::Inline, "int64", "count"},
                        {Arg::Kind::Inline, "int64", "length"},
                        {Arg::Kind::Inline, "float", "scale"}},
          .max_threads = group_threads,
          .call = "copy_spectra(context, memory, input, out, count, length, scale)"};
}

}  // namespace ferrule::detail
