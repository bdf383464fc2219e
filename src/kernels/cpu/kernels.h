// The CPU's kernel set. Each kernel is defined in its family's folder.
#pragma once

#include <memory>

#include "base/convolution_shape.h"
#include "kernels/kernel_set.h"

namespace ferrule::detail::cpu {

class CpuKernels final : public KernelSet {
 public:
  [[nodiscard]] std::shared_ptr<const FusedKernel> fused(const Program& program) const override;
  [[nodiscard]] bool takes_whole_rows(const RowsShape& shape) const override;
  void matmul(Encoder& encoder, const MatmulLaunch& launch) const override;
  [[nodiscard]] bool has_fused_matmul(const MatmulLaunch& layout,
                                      const MatmulFusion& outline) const override;
  void fused_matmul(Encoder& encoder, const MatmulLaunch& launch,
                    const MatmulFusion& fusion) const override;
  void masked_matmul(Encoder& encoder, const MaskedMatmulLaunch& launch) const override;
  void gather(Encoder& encoder, const IndexedLaunch& launch) const override;
  void scatter(Encoder& encoder, const IndexedLaunch& launch) const override;
  void scan(Encoder& encoder, const ScanLaunch& launch) const override;
  bool scan_with_prologue(Encoder& encoder, const ScanLaunch& launch,
                          const Prologue& prologue) const override;
  void arg_sort(Encoder& encoder, const SortLaunch& launch) const override;
  [[nodiscard]] bool has_sort(Dtype dtype, std::int64_t /*length*/) const override {
    return size_of(dtype) == 4;
  }
  void sort(Encoder& encoder, const SortLaunch& launch) const override;
  void rope(Encoder& encoder, const RopeLaunch& launch) const override;

  [[nodiscard]] bool has_attention(const AttentionShape& shape,
                                   const AttentionLayout& layout) const override;
  void attention(Encoder& encoder, const AttentionLaunch& launch) const override;
  [[nodiscard]] bool has_convolution(const ConvolutionShape& shape) const override {
    return shape.pass == ConvolutionPass::Forward || !shape.is_depthwise();
  }
  void convolution(Encoder& encoder, const ConvolutionLaunch& launch) const override;
  [[nodiscard]] bool has_quantized_matmul(const QuantizedMatmulShape& shape) const override;
  void quantized_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch) const override;
  [[nodiscard]] bool has_fused_quantized_matmul(const QuantizedMatmulShape& shape,
                                                const MatmulFusion& outline) const override;
  void fused_quantized_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch,
                              const MatmulFusion& fusion) const override;
  [[nodiscard]] bool has_fft(const FftShape& shape, const FftLayout& layout) const override;
  void fft(Encoder& encoder, const FftLaunch& launch) const override;
  [[nodiscard]] bool has_selection(const SelectionShape& shape) const override;
  void select(Encoder& encoder, const SelectionLaunch& launch) const override;
  [[nodiscard]] bool has_linalg(const LinalgShape& /*shape*/) const override { return true; }
  void linalg(Encoder& encoder, const LinalgLaunch& launch) const override;
  [[nodiscard]] bool has_recurrence(const RecurrenceShape& shape) const override;
  void recurrence(Encoder& encoder, const RecurrenceLaunch& launch) const override;
};

}  // namespace ferrule::detail::cpu
