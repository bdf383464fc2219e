// The GPU's kernels, one job each. An `encode_*` keeps its variants in the table that it is given,
// and the `define_*` beside it says what those variants are. For fused ones see fused_variant.h.
#pragma once

#include <cstdint>
#include <memory>

#include "kernels/gpu/codegen/definition.h"
#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/gpu/reduce/teams.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/indexed.h"
#include "kernels/launches/reduce.h"

namespace ferrule::detail {

enum class IndexedCopy : std::uint8_t { Gather, Scatter };
void encode_indexed(Encoder& encoder, const PipelineTable& table, IndexedCopy copy,
                    const IndexedLaunch& launch);
KernelDefinition define_indexed(IndexedCopy copy, int indices, int axes,
                                std::optional<IndexedLaunch::Combination> combine = {});

void encode_scan(Encoder& encoder, const PipelineTable& table, const ScanLaunch& launch);
/// False, with nothing recorded, if one kernel cannot do both.
bool encode_scan(Encoder& encoder, const ScanLaunch& launch, const Prologue& prologue);
/// For a caller that has scratch space of its own, and sets this much of it aside.
std::size_t scan_scratch_bytes(const ScanShape& shape, const Device& device);
void encode_scan(Encoder& encoder, const PipelineTable& table, const ScanLaunch& launch,
                 Location scratch);
KernelDefinition define_scan(ScanOp op, Dtype dtype, Along direction);
/// For CUDA, and dtypes of up to 4 bytes.
KernelDefinition define_lookback_scan(ScanOp op, Dtype dtype);

enum class SortStep : std::uint8_t { ShortRows, Rows, CountDigits, MoveByDigit, MoveValues };
void encode_arg_sort(Encoder& encoder, const PipelineTable& table, const PipelineTable& scans,
                     const SortLaunch& launch);
bool suits_value_sort(Dtype dtype, std::int64_t length);
void encode_sort(Encoder& encoder, const PipelineTable& table, const PipelineTable& scans,
                 const SortLaunch& launch);
KernelDefinition define_sort(SortStep step, Dtype dtype);

void encode_rope(Encoder& encoder, const PipelineTable& table, const RopeLaunch& launch);
KernelDefinition define_rope(Dtype dtype);

bool suits_depthwise_kernel(const ConvolutionShape& shape);
void encode_depthwise(Encoder& encoder, const PipelineTable& table,
                      const ConvolutionLaunch& launch);
/// A thread takes `lanes` channels: 1 or 4.
KernelDefinition define_depthwise(Dtype dtype, int lanes);

/// What a back end has libraries for. Where it has none, the ops run as their decompositions.
class SignalKernels {
 public:
  virtual ~SignalKernels() = default;
  [[nodiscard]] virtual bool has_convolution(const ConvolutionShape& shape) const = 0;
  virtual void convolution(Encoder& encoder, const ConvolutionLaunch& launch) const = 0;
  [[nodiscard]] virtual bool has_fft(const FftShape& shape) const = 0;
  virtual void fft(Encoder& encoder, const FftLaunch& launch) const = 0;
};
std::unique_ptr<SignalKernels> make_cuda_signal_kernels(const Device& device);

// What cuDNN's convolutions in 16 bits need done before and after them. `lanes` is 1 or 8.
KernelDefinition define_im2col(int lanes);
KernelDefinition define_group_repair(Dtype dtype);

/// Copies half spectra, without the imaginary parts that a real signal cannot have.
KernelDefinition define_spectrum_copy();

}  // namespace ferrule::detail
