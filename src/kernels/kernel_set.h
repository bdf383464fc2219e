// The kernels that a device offers the planner, in terms of buffers, sizes and strides.
//
// Everywhere here: a Location leads to the element at index (0, ..., 0) and is aligned only to its
// dtype; strides are in elements and may be zero or negative unless it says otherwise; no size is
// 0; offsets may pass 2^31; outputs are dense and row-major unless they have strides. Calls come
// from several threads at once. Results repeat exactly from run to run, unless it says otherwise. A
// kernel's compiled form must not depend on a size that grows as a decoder runs.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "base/attention_shape.h"
#include "base/convolution_shape.h"
#include "base/fourier.h"
#include "base/map_ops.h"
#include "base/quantized_matmul_shape.h"
#include "ferrule/shape.h"
#include "kernels/encoder.h"
#include "kernels/program.h"

namespace ferrule::detail {

/// Elements laid over the domain of a launch.
struct Operand {
  Location data;
  Strides strides;
};

struct FusedOperand {
  Location data;  ///< No buffer for an Index operand.
  Strides strides;
  std::int64_t first_index = 0;  ///< What an Index operand gives at (0, ..., 0).
};

/// See Note [Domains and levels]. Neighbouring axes are merged wherever all operands allow it.
struct FusedLaunch {
  Shape shape;                             ///< At least one kept axis, then the reduced ones.
  int reduced_rank = 0;                    ///< At least 1 if the program has rows, and otherwise 0.
  std::span<const FusedOperand> operands;  ///< Row operands have stride 0 on the reduced axes.
  std::span<const std::uint64_t> scalars;  ///< As `Scalar::bits`.
};

/// A program made ready for one device. It picks, builds and remembers a variant for each class of
/// layouts that it meets.
class FusedKernel {
 public:
  virtual ~FusedKernel() = default;
  virtual void encode(Encoder& encoder, const FusedLaunch& launch) const = 0;
};

/// One of `row_stride` and `column_stride` is 1, and the other is at least the length of that run.
struct MatrixOperand {
  Location data;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  Strides batch_strides;
};

/// out[batch, m, n] = a[batch, m, k] @ b[batch, k, n], for real floating dtypes. It accumulates in
/// float32 or wider, and float32 is full precision.
struct MatmulLaunch {
  Dtype dtype = Dtype::Float32;
  Shape batch;  ///< Merged where possible; empty for a single matmul.
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  MatrixOperand a;
  MatrixOperand b;
  Location out;
  bool keeps_float32 = false;  ///< For 16-bit operands: the sums are stored as they are.

  [[nodiscard]] Dtype out_dtype() const { return keeps_float32 ? Dtype::Float32 : dtype; }
};

/// A fused program with no rows, whose domain is the result of a matmul, in its order.
struct Epilogue {
  const FusedKernel& kernel;
  const FusedLaunch& launch;
  int slot;  ///< The only operand that reads the matmul.
};

/// Indices into one axis of a table. A negative index counts from the end.
struct IndexOperand {
  Operand values;
  Dtype dtype = Dtype::Int32;  ///< int32, uint32 or int64.
  std::int64_t axis_size = 0;
  std::int64_t axis_stride = 0;
};

inline constexpr std::size_t max_index_operands = 16;

/// At each point p of the domain, the table's element is at
///     dot(p, table.strides) + sum over indices of values[p] * axis_stride.
/// A gather copies it to `items[p]`, with indices clamped. A scatter overwrites it with `items[p]`,
/// and skips a point with an index out of range; where points collide, any one wins. With
/// `combine` every point counts, and on a GPU floats meet in no fixed order.
struct IndexedLaunch {
  struct Combination {
    ReduceOp op;
    Dtype dtype;  ///< Of 4 or 8 bytes.
  };

  std::size_t element_bytes = 0;
  Shape shape;  ///< At least one axis; merged where possible.
  Operand table;
  Operand items;
  std::span<const IndexOperand> indices;
  std::optional<Combination> combine = {};
  bool is_distinct = false;  ///< No two points of a scatter reach one element.
  /// Unless it is 0, a gather gives this for an index out of range: an element, repeated to 64
  /// bits.
  std::uint64_t fill = 0;
  /// If it has a buffer: an int64 for each of `indices`, which gets any of its values that is out
  /// of range, and is otherwise not touched.
  Location faults = {};
};

/// Gives a uint32 for each point of `shape`.
struct ArgReduceLaunch {
  ArgReduceOp op = ArgReduceOp::ArgMax;
  Dtype dtype = Dtype::Float32;
  Shape shape;  ///< The kept axes: at least one, merged where possible.
  Operand input;
  std::int64_t axis_size = 0;
  std::int64_t axis_stride = 0;
  Location out;
};

/// A scan along the middle axis of a dense (outer, length, inner).
struct ScanShape {
  ScanOp op = ScanOp::Sum;
  Dtype dtype = Dtype::Float32;
  bool reverse = false;
  bool inclusive = true;
  std::int64_t outer = 1;
  std::int64_t length = 0;
  std::int64_t inner = 1;
};

struct ScanLaunch {
  ScanShape shape;
  Location input;
  Location out;
};

/// For each dense row, the uint32 indices that put it in rising order. Equal values, and so the two
/// zeros, keep their order, and NaN comes last. For all dtypes but complex64.
struct SortLaunch {
  Dtype dtype = Dtype::Float32;
  std::int64_t rows = 0;
  std::int64_t length = 0;
  Location input;
  Location out;
};

/// Rotary embedding of float32, float16 or bfloat16, computed in float32 and rounded once. Pair i
/// of the row at `position` turns by float(offset + position) * scale * inverse_frequency[i], where
/// that is 1 / frequencies[i], or exp(-i * log(base) / (rotated / 2)). Features past `rotated` are
/// copied.
struct RopeLaunch {
  Dtype dtype = Dtype::Float32;
  Shape shape;    ///< (batch, heads, positions, features).
  Operand input;  ///< The last stride is 1.
  std::int64_t rotated = 0;
  bool interleaved = false;  ///< Pairs are (2i, 2i + 1), and otherwise (i, i + rotated / 2).
  float base = 0;
  float scale = 1;
  std::int64_t offset = 0;
  std::optional<Location> frequencies;  ///< Dense float32.
  Location out;
};

/// Strides over (batch, heads, positions, features), of which the last is 1. Those of the mask are
/// any, over (batch, query_heads, queries, keys).
struct AttentionLayout {
  using Steps = std::array<std::int64_t, 4>;

  Steps q{};
  Steps k{};
  Steps v{};
  Steps mask{};
  /// With it, the kernel gives the gradients.
  std::optional<Steps> cotangent = {};
  /// Whether every row of q, k, v and the cotangent is known to start at a multiple of 16 bytes,
  /// and any result and logsumexp that it reads to be dense and to start so.
  bool is_aligned = false;
  /// Forwards it writes it, and backwards it reads it. See Note [Attention's logsumexp].
  bool has_logsumexp = false;

  auto operator<=>(const AttentionLayout&) const = default;

  /// Whether it asks for the attention's result and no more.
  [[nodiscard]] bool is_plain() const { return !cotangent && !has_logsumexp; }
};

/// softmax(scale * q k^T + mask) v for float32, float16 or bfloat16, summed in float32. A row with
/// no key left gives zeros. A sink is one more score of each row, whose value is zero.
struct AttentionLaunch {
  AttentionShape shape;
  AttentionLayout layout;
  float scale = 1;
  Location q;
  Location k;
  Location v;
  Location mask;
  /// (batch, queries, query_heads, value_size), or as `PackedGradients` says. It has no buffer if
  /// only the logsumexp is wanted.
  Location out;
  Location sinks = {};  ///< A float32 for each query head.
  Location cotangent = {};
  Location result = {};  ///< Of the forward pass, for gradients that have its logsumexp.
  Location logsumexp = {};

  [[nodiscard]] Work work() const {
    const std::uint64_t features = shape.key_size + shape.value_size;
    const std::uint64_t rows = shape.rows() + shape.batch * shape.key_heads * shape.keys;
    return {(layout.cotangent ? 2 : 1) * rows * features * size_of(shape.dtype),
            (layout.cotangent ? 5 : 2) * features * shape.pairs()};
  }
};

/// Both operands are aligned to 16. It accumulates in float32 or wider, and float32 is full
/// precision.
struct ConvolutionLaunch {
  ConvolutionShape shape;
  Location input;    ///< The first operand: for the input's gradient, the cotangent.
  Location weights;  ///< The second operand: for the weights' gradient, the cotangent.
  Location out;

  [[nodiscard]] Work work() const {
    return {shape.elements() * size_of(shape.dtype),
            std::uint64_t{2} * shape.pixels() * shape.filters * shape.depth()};
  }
};

/// All operands are dense, and as `QuantizedMatmulParameters` describes them. Sums are in float32.
struct QuantizedMatmulLaunch {
  QuantizedMatmulShape shape;
  Location x;
  Location weights;
  Location scales;
  Location biases;
  Location left_indices;
  Location right_indices;
  Location out;

  [[nodiscard]] Work work() const {
    const std::uint64_t size = size_of(shape.dtype);
    const std::uint64_t row =
        shape.row_bytes() + shape.groups() * (shape.format.has_biases() ? 2 * size : 1);
    return {std::min(shape.pairs, shape.rights) * shape.n * row +
                (shape.lefts * shape.k + shape.pairs * shape.n) * shape.m * size,
            std::uint64_t{2} * shape.pairs * shape.m * shape.n * shape.k};
  }
};

struct FftLaunch {
  FftShape shape;
  Location input;
  Location out;

  [[nodiscard]] Work work() const {
    const std::uint64_t points =
        shape.outer * shape.points() * shape.inner / (is_real(shape.kind) ? 2 : 1);
    return {16 * points,
            5 * points * std::bit_width(static_cast<std::uint64_t>(shape.points() - 1))};
  }
};

class KernelSet {
 public:
  virtual ~KernelSet() = default;

  /// Cheap: nothing is compiled before the first `encode`.
  [[nodiscard]] virtual std::shared_ptr<const FusedKernel> fused(const Program& program) const = 0;
  /// Whether rows of this shape should be fused into a program of several passes. If not, each
  /// reduction gets a program of one pass, which can be spread over the whole device.
  [[nodiscard]] virtual bool takes_whole_rows(std::int64_t rows, std::int64_t length) const = 0;

  virtual void matmul(Encoder& encoder, const MatmulLaunch& launch) const = 0;
  virtual void gather(Encoder& encoder, const IndexedLaunch& launch) const = 0;
  virtual void scatter(Encoder& encoder, const IndexedLaunch& launch) const = 0;
  virtual void arg_reduce(Encoder& encoder, const ArgReduceLaunch& launch) const = 0;
  virtual void scan(Encoder& encoder, const ScanLaunch& launch) const = 0;
  virtual void arg_sort(Encoder& encoder, const SortLaunch& launch) const = 0;
  virtual void rope(Encoder& encoder, const RopeLaunch& launch) const = 0;

  /// It gives false, with nothing recorded, where there is no such kernel. What `launch.out` holds
  /// afterwards is undefined.
  virtual bool matmul_with_epilogue(Encoder& /*encoder*/, const MatmulLaunch& /*launch*/,
                                    const Epilogue& /*epilogue*/) const {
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
  [[nodiscard]] virtual bool has_fft(const FftShape& shape) const = 0;
  virtual void fft(Encoder& encoder, const FftLaunch& launch) const = 0;
};

/// The kernels of the process's handle on that device.
const KernelSet& kernels_for(DeviceId device);

// Each family of kernels defines its own of these.
std::unique_ptr<KernelSet> make_cpu_kernels();
std::unique_ptr<KernelSet> make_gpu_kernels(const Device& device);

}  // namespace ferrule::detail
