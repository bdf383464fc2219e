// The kernels that a GPU offers the planner.
#include <memory>

#include "kernels/gpu/attention/attention.h"
#include "kernels/gpu/conv/few_filters.h"
#include "kernels/gpu/elementwise/fused_kernel.h"
#include "kernels/gpu/fft/fft.h"
#include "kernels/gpu/gemm/implicit_gemm.h"
#include "kernels/gpu/gemm/matmuls.h"
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/linalg/linalg.h"
#include "kernels/gpu/recurrence/recurrence.h"
#include "kernels/gpu/sort/selection.h"
#include "kernels/launches/convolution.h"
#include "kernels/launches/fft.h"
#include "kernels/launches/fused.h"
#include "kernels/launches/indexed.h"
#include "kernels/launches/matmul.h"
#include "kernels/launches/quantized_matmul.h"
#include "kernels/launches/reduce.h"
#include "kernels/launches/rope.h"
#include "kernels/launches/sort.h"

namespace ferrule::detail {

namespace {

class GpuKernels final : public KernelSet {
 public:
  explicit GpuKernels(const Device& device)
      : info_(device.info()),
        linalg_(device),
        matmuls_(device),
        signals_(device.info().backend == Backend::Cuda ? make_cuda_signal_kernels(device)
                                                        : nullptr),
        attention_(make_gpu_attention(device)) {}

  [[nodiscard]] std::shared_ptr<const FusedKernel> fused(const Program& program) const override {
    return std::make_shared<GpuFusedKernel>(program);
  }

  [[nodiscard]] bool takes_whole_rows(const RowsShape& shape) const override {
    return suits_whole_rows(shape, info_.compute_units);
  }

  void matmul(Encoder& encoder, const MatmulLaunch& launch) const override {
    matmuls_.encode(encoder, launch, {});
  }
  [[nodiscard]] bool has_fused_matmul(const MatmulLaunch& layout,
                                      const MatmulFusion& outline) const override {
    return matmuls_.takes(layout, outline);
  }
  void fused_matmul(Encoder& encoder, const MatmulLaunch& launch,
                    const MatmulFusion& fusion) const override {
    matmuls_.encode(encoder, launch, fusion);
  }
  void masked_matmul(Encoder& encoder, const MaskedMatmulLaunch& launch) const override {
    matmuls_.encode(encoder, launch);
  }
  [[nodiscard]] bool has_sort(Dtype dtype, std::int64_t length) const override {
    return suits_value_sort(dtype, length);
  }
  void sort(Encoder& encoder, const SortLaunch& launch) const override {
    encode_sort(encoder, sort_, scan_, launch);
  }
  void gather(Encoder& encoder, const IndexedLaunch& launch) const override {
    encode_indexed(encoder, indexed_, IndexedCopy::Gather, launch);
  }
  void scatter(Encoder& encoder, const IndexedLaunch& launch) const override {
    encode_indexed(encoder, indexed_, IndexedCopy::Scatter, launch);
  }
  void scan(Encoder& encoder, const ScanLaunch& launch) const override {
    encode_scan(encoder, scan_, launch);
  }
  bool scan_with_prologue(Encoder& encoder, const ScanLaunch& launch,
                          const Prologue& prologue) const override {
    return encode_scan(encoder, launch, prologue);
  }
  void arg_sort(Encoder& encoder, const SortLaunch& launch) const override {
    encode_arg_sort(encoder, sort_, scan_, launch);
  }
  void rope(Encoder& encoder, const RopeLaunch& launch) const override {
    encode_rope(encoder, rope_, launch);
  }
  [[nodiscard]] bool has_attention(const AttentionShape& shape,
                                   const AttentionLayout& layout) const override {
    return attention_->takes(shape, layout);
  }
  void attention(Encoder& encoder, const AttentionLaunch& launch) const override {
    attention_->encode(encoder, launch);
  }

  [[nodiscard]] bool has_convolution(const ConvolutionShape& shape) const override {
    if (suits_depthwise_kernel(shape) || suits_few_filters(shape)) return true;
    if (takes_implicit_gemm(shape)) return shape.pass != ConvolutionPass::InputGradient;
    return signals_ && signals_->has_convolution(shape);
  }
  void convolution(Encoder& encoder, const ConvolutionLaunch& launch) const override {
    if (suits_depthwise_kernel(launch.shape)) return encode_depthwise(encoder, depthwise_, launch);
    if (suits_few_filters(launch.shape)) return encode_few_filters(encoder, few_filters_, launch);
    if (takes_implicit_gemm(launch.shape)) return matmuls_.encode(encoder, launch);
    signals_->convolution(encoder, launch);
  }
  [[nodiscard]] bool has_quantized_matmul(const QuantizedMatmulShape& shape) const override {
    return matmuls_.takes(shape);
  }
  void quantized_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch) const override {
    matmuls_.encode(encoder, launch, {});
  }
  [[nodiscard]] bool has_fused_quantized_matmul(const QuantizedMatmulShape& shape,
                                                const MatmulFusion& outline) const override {
    return matmuls_.takes(shape, outline);
  }
  void fused_quantized_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch,
                              const MatmulFusion& fusion) const override {
    matmuls_.encode(encoder, launch, fusion);
  }
  [[nodiscard]] bool has_fft(const FftShape& shape, const FftLayout& layout) const override {
    return suits_fft_kernel(shape, layout, info_.backend) || suits_fft_library(shape, layout);
  }
  /// The library's real inverse copies its input first.
  void fft(Encoder& encoder, const FftLaunch& launch) const override {
    const bool has_kernel = suits_fft_kernel(launch.shape, launch.layout, info_.backend);
    if (has_kernel && (launch.shape.kind == FftKind::RealInverse ||
                       !suits_fft_library(launch.shape, launch.layout)))
      return encode_fft(encoder, fft_, launch);
    signals_->fft(encoder, launch);
  }
  [[nodiscard]] bool has_selection(const SelectionShape& shape) const override {
    return suits_selection_kernel(shape);
  }
  void select(Encoder& encoder, const SelectionLaunch& launch) const override {
    encode_selection(encoder, selection_, launch);
  }
  [[nodiscard]] bool has_linalg(const LinalgShape& shape) const override {
    return linalg_.takes(shape);
  }
  void linalg(Encoder& encoder, const LinalgLaunch& launch) const override {
    linalg_.encode(encoder, launch);
  }
  [[nodiscard]] bool has_recurrence(const RecurrenceShape& shape) const override {
    return suits_recurrence_kernel(shape);
  }
  void recurrence(Encoder& encoder, const RecurrenceLaunch& launch) const override {
    encode_recurrence(encoder, recurrence_, launch);
  }

 private:
  /// cuDNN is the quicker only on the tensor cores, which it cannot use for float32 at full
  /// precision.
  [[nodiscard]] bool takes_implicit_gemm(const ConvolutionShape& shape) const {
    return (shape.dtype == Dtype::Float32 || !signals_) && suits_implicit_gemm(shape);
  }

  [[nodiscard]] bool suits_fft_library(const FftShape& shape, const FftLayout& layout) const {
    return signals_ && layout.is_plain &&
           (layout.scale == 1 || shape.kind == FftKind::RealInverse) && signals_->has_fft(shape);
  }

  DeviceInfo info_;
  LinalgKernels linalg_;
  GpuMatmuls matmuls_;
  std::unique_ptr<SignalKernels> signals_;  ///< Null on Metal.
  std::unique_ptr<AttentionKernel> attention_;
  PipelineTable indexed_;
  PipelineTable scan_;
  PipelineTable sort_;
  PipelineTable selection_;
  PipelineTable fft_;
  PipelineTable few_filters_;
  PipelineTable recurrence_;
  PipelineTable rope_;
  PipelineTable depthwise_;
};

}  // namespace

std::unique_ptr<KernelSet> make_gpu_kernels(const Device& device) {
  return std::make_unique<GpuKernels>(device);
}

}  // namespace ferrule::detail
