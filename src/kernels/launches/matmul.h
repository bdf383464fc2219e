// A matmul's launch, and the programs that may be fused with it.
//
// Note [Anchors]
// A matmul's *epilogue* is the fused program that first reads its product, and a *prologue* one
// that makes an operand for it alone. They run inside its kernel, and what passes between them
// takes no memory. When it makes a plan, and again under a guard, the planner asks the device
// whether it wants them. It then knows sizes and the matrices' strides, but neither addresses nor
// the programs' operands. A device that says yes must take any of those: there is no other way to
// run the step.
//
// The programs see what they would in memory: the product is rounded to its dtype first. An output
// of an epilogue may share its memory with an input of it that has the same strides, but with
// nothing that the matmul or a prologue reads.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/launches/fused.h"

namespace ferrule::detail {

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

/// A fused program whose domain is a dense matrix. The matrices of a batch lie one under another.
/// It has no Gather and no Scatter.
struct MatrixProgram {
  static constexpr std::size_t most_axes = 5;  ///< Of its rows.

  explicit operator bool() const { return kernel != nullptr; }

  const FusedKernel* kernel = nullptr;  ///< Null if there is no such program.
  /// The operand that is the matrix, and has no buffer: an epilogue's Load, or a prologue's Store.
  int slot = -1;
  // These are empty while the device is only asked.
  Shape shape =
      {};  ///< One or more axes that count the rows, in their order, and then the columns.
  std::span<const FusedOperand> operands = {};  ///< Row operands have stride 0 on reduced axes.
  std::span<const std::uint64_t> scalars = {};
};

/// Which elements of the product make a row of an epilogue, as in Note [Domains and levels]. Rows
/// and columns are those of the whole batch.
enum class Reduced : std::uint8_t { Nothing, EachRow, EachColumn, Everything };

struct MatmulFusion {
  MatrixProgram epilogue;  ///< It may have several passes.
  Reduced reduced = Reduced::Nothing;
  bool stores_product = true;  ///< If not, the launch's `out` has no buffer.
  /// Of a and of b, which then has no buffer. Such a program has no rows and one Store. Its matrix
  /// is the operand as it would lie in memory: element (i, j) is in row and column divmod(offset,
  /// columns), for the offset that the operand's strides give. All strides but the one of 1 are
  /// multiples of `columns`, which is more than 1.
  std::array<MatrixProgram, 2> prologues = {};
};

}  // namespace ferrule::detail
