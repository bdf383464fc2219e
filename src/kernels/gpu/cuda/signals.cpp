// Keeps the calls of cuDNN and cuFFT that are ready, and records them.
#include "base/recent_cache.h"
#include "kernels/gpu/cuda/library_calls.h"
#include "kernels/gpu/kernels.h"

namespace ferrule::detail {
namespace {

using cuda::LibraryCall;

constexpr std::int64_t group_threads = 256;

class CudaSignalKernels final : public SignalKernels {
 public:
  explicit CudaSignalKernels(Device device) : device_(std::move(device)) {}

  [[nodiscard]] bool has_convolution(const ConvolutionShape& shape) const override {
    return call_for(shape).has_value();
  }
  [[nodiscard]] bool has_fft(const FftShape& shape) const override {
    return call_for(shape).has_value();
  }

  void convolution(Encoder& encoder, const ConvolutionLaunch& launch) const override {
    const LibraryCall call = call_for(launch.shape).value();
    SmallVector<Arg, 4> args{launch.input.read(), launch.weights.read(), launch.out.write()};
    if (call.workspace_bytes > 0) args.push_back(encoder.scratch(call.workspace_bytes).write());
    encoder.commands().dispatch(call.pipeline, {}, {}, args, launch.work());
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
      encoder.commands().dispatch(
          copies_.get(encoder, 0, define_spectrum_copy), make_size(ceil_div(copied, group_threads)),
          make_size(group_threads),
          {launch.input.read(), scratch.write(), Arg::value(copied), Arg::value(shape.lengths[0])},
          {2 * copy_bytes, 0});
    }
    SmallVector<Arg, 3> args{copied > 0 ? scratch.write() : launch.input.read(),
                             launch.out.write()};
    if (call.workspace_bytes > 0) args.push_back((scratch + copy_bytes).write());
    encoder.commands().dispatch(call.pipeline, {}, {}, args, launch.work());
  }

 private:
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
  PipelineTable copies_;
};

}  // namespace

std::unique_ptr<SignalKernels> make_cuda_signal_kernels(const Device& device) {
  return std::make_unique<CudaSignalKernels>(device);
}

KernelDefinition define_spectrum_copy() {
  return {.label = "copy_spectra",
          .header = "spectra.h",
          .arguments = {{Arg::Kind::Read, "Complex64", "input"},
                        {Arg::Kind::Write, "Complex64", "out"},
                        {Arg::Kind::Inline, "int64", "count"},
                        {Arg::Kind::Inline, "int64", "length"}},
          .max_threads = group_threads,
          .call = "copy_spectra(context, memory, input, out, count, length)"};
}

}  // namespace ferrule::detail
