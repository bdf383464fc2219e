// The CPU's kernels, one to a file. kernels/kernel_set.h says what each does.
#pragma once

#include <memory>

#include "kernels/kernel_set.h"

namespace ferrule::detail::cpu {

std::shared_ptr<const FusedKernel> make_fused_kernel(const Program& program);
void encode_matmul(Encoder& encoder, const MatmulLaunch& launch);
void encode_gather(Encoder& encoder, const IndexedLaunch& launch);
void encode_scatter(Encoder& encoder, const IndexedLaunch& launch);
void encode_arg_reduce(Encoder& encoder, const ArgReduceLaunch& launch);
void encode_scan(Encoder& encoder, const ScanLaunch& launch);
void encode_arg_sort(Encoder& encoder, const ArgSortLaunch& launch);
bool encode_sort(Encoder& encoder, const ArgSortLaunch& launch, Location sorted);
void encode_quantized_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch);
void encode_rope(Encoder& encoder, const RopeLaunch& launch);
bool attention_fits(const AttentionShape& shape);
void encode_attention(Encoder& encoder, const AttentionLaunch& launch);
void encode_convolution(Encoder& encoder, const ConvolutionLaunch& launch);
bool fft_fits(const FftShape& shape);
void encode_fft(Encoder& encoder, const FftLaunch& launch);

}  // namespace ferrule::detail::cpu
