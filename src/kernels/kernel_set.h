// The kernels that a device offers the planner, in terms of buffers, sizes and strides. Each
// kernel's arguments are in a header of `launches/`.
//
// Everywhere here: a Location leads to the element at index (0, ..., 0) and is aligned only to its
// dtype; strides are in elements and may be zero or negative unless it says otherwise; no size is
// 0; offsets may pass 2^31; outputs are dense and row-major unless they have strides. Calls come
// from several threads at once. Results repeat exactly from run to run, unless it says otherwise. A
// size that grows as a decoder runs may choose among a few compiled forms, but is in none of them.
#pragma once

#include <cstdint>
#include <memory>

#include "ferrule/dtype.h"
#include "ferrule/shape.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

struct AttentionLaunch;
struct AttentionLayout;
struct AttentionShape;
struct ConvolutionLaunch;
struct ConvolutionShape;
struct FftLaunch;
struct FftLayout;
struct FftShape;
class FusedKernel;
struct IndexedLaunch;
struct LinalgLaunch;
struct LinalgShape;
struct MaskedMatmulLaunch;
struct MatmulFusion;
struct MatmulLaunch;
struct Program;
struct Prologue;
struct QuantizedMatmulLaunch;
struct QuantizedMatmulShape;
struct RecurrenceLaunch;
struct RecurrenceShape;
struct RopeLaunch;
struct ScanLaunch;
struct SelectionLaunch;
struct SelectionShape;
struct SortLaunch;

/// The rows of a reduction, as they lie in a dense array.
struct RowsShape {
  std::int64_t rows = 0;
  std::int64_t length = 0;
  /// How many elements of a row are adjacent: all if the reduced axes are the last, and 1 if the
  /// last axis is kept.
  std::int64_t run = 0;
  /// How many rows take turns in memory, a run each. 1 if the reduced axes are the last.
  std::int64_t interleaved = 1;
};

class KernelSet {
 public:
  virtual ~KernelSet() = default;

  /// Cheap: nothing is compiled before the first `encode`.
  [[nodiscard]] virtual std::shared_ptr<const FusedKernel> fused(const Program& program) const = 0;
  /// Whether such rows should be fused into a program of several passes. If not, they get programs
  /// of one pass, which can be spread over the whole device.
  [[nodiscard]] virtual bool takes_whole_rows(const RowsShape& shape) const = 0;

  virtual void matmul(Encoder& encoder, const MatmulLaunch& launch) const = 0;
  virtual void masked_matmul(Encoder& encoder, const MaskedMatmulLaunch& launch) const = 0;
  virtual void gather(Encoder& encoder, const IndexedLaunch& launch) const = 0;
  virtual void scatter(Encoder& encoder, const IndexedLaunch& launch) const = 0;
  virtual void scan(Encoder& encoder, const ScanLaunch& launch) const = 0;
  virtual void arg_sort(Encoder& encoder, const SortLaunch& launch) const = 0;
  virtual void rope(Encoder& encoder, const RopeLaunch& launch) const = 0;

  // Whether a matmul should run with these programs, and running it if so. See Note [Anchors].
  [[nodiscard]] virtual bool has_fused_matmul(const MatmulLaunch& /*layout*/,
                                              const MatmulFusion& /*outline*/) const {
    return false;
  }
  virtual void fused_matmul(Encoder& /*encoder*/, const MatmulLaunch& /*launch*/,
                            const MatmulFusion& /*fusion*/) const {}
  /// For a shape that `has_quantized_matmul`. It gets no prologues.
  [[nodiscard]] virtual bool has_fused_quantized_matmul(const QuantizedMatmulShape& /*shape*/,
                                                        const MatmulFusion& /*outline*/) const {
    return false;
  }
  virtual void fused_quantized_matmul(Encoder& /*encoder*/, const QuantizedMatmulLaunch& /*launch*/,
                                      const MatmulFusion& /*fusion*/) const {}

  /// It gives false, with nothing recorded, where there is no such kernel. Then the program runs
  /// first, and the scan in place.
  virtual bool scan_with_prologue(Encoder& /*encoder*/, const ScanLaunch& /*launch*/,
                                  const Prologue& /*prologue*/) const {
    return false;
  }

  // Where there is no kernel for a shape, the op runs as its decomposition.
  [[nodiscard]] virtual bool has_sort(Dtype dtype, std::int64_t length) const = 0;
  /// Writes the rows themselves in their order, in place of their indices.
  virtual void sort(Encoder& encoder, const SortLaunch& launch) const = 0;
  [[nodiscard]] virtual bool has_attention(const AttentionShape& shape,
                                           const AttentionLayout& layout) const = 0;
  virtual void attention(Encoder& encoder, const AttentionLaunch& launch) const = 0;
  [[nodiscard]] virtual bool has_convolution(const ConvolutionShape& shape) const = 0;
  virtual void convolution(Encoder& encoder, const ConvolutionLaunch& launch) const = 0;
  [[nodiscard]] virtual bool has_quantized_matmul(const QuantizedMatmulShape& shape) const = 0;
  virtual void quantized_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch) const = 0;
  [[nodiscard]] virtual bool has_fft(const FftShape& shape, const FftLayout& layout) const = 0;
  virtual void fft(Encoder& encoder, const FftLaunch& launch) const = 0;
  [[nodiscard]] virtual bool has_selection(const SelectionShape& shape) const = 0;
  virtual void select(Encoder& encoder, const SelectionLaunch& launch) const = 0;
  [[nodiscard]] virtual bool has_linalg(const LinalgShape& shape) const = 0;
  virtual void linalg(Encoder& encoder, const LinalgLaunch& launch) const = 0;
  [[nodiscard]] virtual bool has_recurrence(const RecurrenceShape& shape) const = 0;
  virtual void recurrence(Encoder& encoder, const RecurrenceLaunch& launch) const = 0;
};

/// The kernels of the process's handle on that device.
const KernelSet& kernels_for(DeviceId device);

// Each family of kernels defines its own of these.
std::unique_ptr<KernelSet> make_cpu_kernels();
std::unique_ptr<KernelSet> make_gpu_kernels(const Device& device);

}  // namespace ferrule::detail
