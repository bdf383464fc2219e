// A matmul's launch, and its epilogue.
#pragma once

#include <cstdint>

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

/// A fused program with no rows, whose domain is the result of a matmul, in its order.
struct Epilogue {
  const FusedKernel& kernel;
  const FusedLaunch& launch;
  int slot;  ///< The only operand that reads the matmul.
};

}  // namespace ferrule::detail
