// How a GEMM is cut into tiles, for both of Metal's kernels.
#pragma once

#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/vector.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// A threadgroup takes one point of `tiles`: along axis 0 a block of columns, along axis 1 a block
/// of rows, and then a matrix of the batch.
template <int Axes>
struct GemmLaunch {
  enum : int { a, b, out, first_row, first_column, operands };

  GemmParameters sizes;
  Walk<int64, operands, Axes> tiles;
};

}  // namespace ferrule::shader
