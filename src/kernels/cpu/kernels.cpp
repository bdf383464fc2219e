#include "kernels/cpu/kernels.h"

namespace ferrule::detail {
namespace {

class CpuKernels final : public KernelSet {
 public:
  [[nodiscard]] std::shared_ptr<const FusedKernel> fused(const Program& program) const override {
    return cpu::make_fused_kernel(program);
  }
  /// One thread takes each whole row, so a few very long ones would leave the others idle.
  [[nodiscard]] bool takes_whole_rows(std::int64_t rows, std::int64_t length) const override {
    return rows >= 16 || length <= 256 * 1024;
  }

  void matmul(Encoder& encoder, const MatmulLaunch& launch) const override {
    cpu::encode_matmul(encoder, launch);
  }
  void gather(Encoder& encoder, const IndexedLaunch& launch) const override {
    cpu::encode_gather(encoder, launch);
  }
  void scatter(Encoder& encoder, const IndexedLaunch& launch) const override {
    cpu::encode_scatter(encoder, launch);
  }
  void arg_reduce(Encoder& encoder, const ArgReduceLaunch& launch) const override {
    cpu::encode_arg_reduce(encoder, launch);
  }
  void scan(Encoder& encoder, const ScanLaunch& launch) const override {
    cpu::encode_scan(encoder, launch);
  }
  void arg_sort(Encoder& encoder, const ArgSortLaunch& launch) const override {
    cpu::encode_arg_sort(encoder, launch);
  }
  bool sort(Encoder& encoder, const ArgSortLaunch& launch, Location sorted) const override {
    return cpu::encode_sort(encoder, launch, sorted);
  }
  void rope(Encoder& encoder, const RopeLaunch& launch) const override {
    cpu::encode_rope(encoder, launch);
  }

  [[nodiscard]] bool has_attention(const AttentionShape& shape,
                                   const AttentionLayout& layout) const override {
    return cpu::attention_fits(shape) && !layout.has_logsumexp;
  }
  void attention(Encoder& encoder, const AttentionLaunch& launch) const override {
    cpu::encode_attention(encoder, launch);
  }

  [[nodiscard]] bool has_convolution(const ConvolutionShape& shape) const override {
    return shape.pass == ConvolutionPass::Forward || !shape.is_depthwise();
  }
  void convolution(Encoder& encoder, const ConvolutionLaunch& launch) const override {
    cpu::encode_convolution(encoder, launch);
  }
  [[nodiscard]] bool has_quantized_matmul(const QuantizedMatmulShape& /*shape*/) const override {
    return true;
  }
  void quantized_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch) const override {
    cpu::encode_quantized_matmul(encoder, launch);
  }
  [[nodiscard]] bool has_fft(const FftShape& shape) const override { return cpu::fft_fits(shape); }
  void fft(Encoder& encoder, const FftLaunch& launch) const override {
    cpu::encode_fft(encoder, launch);
  }
};

}  // namespace

std::unique_ptr<KernelSet> make_cpu_kernels() { return std::make_unique<CpuKernels>(); }

}  // namespace ferrule::detail
