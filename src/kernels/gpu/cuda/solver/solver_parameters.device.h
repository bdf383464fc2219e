// What the host tells the kernels around cuSOLVER's calls. Both compile this file.
#pragma once

#ifdef __CUDACC__
#include "ferrule/gpu/linalg_parameters.h"
#endif

namespace ferrule::shader {

/// What is not kept becomes zeros.
enum class Kept : int { All, Lower, Upper };

/// From matrices of any layout to column-major ones.
struct MatrixCopy {
  MatrixStrides from;
  long to_batch;
  int to_column;
  int rows;
  int columns;
  Kept kept;
  bool conjugates;
  /// Elements that are not finite are a fault, and become zeros.
  bool checks;
};

/// Where the parts of a problem's scratch memory start, in bytes. A copy of its matrix is first.
struct SolverScratch {
  long second_copy;
  long info;
  long unit;  ///< What its matrix was divided by.
  long integers;
  long values;
  long vectors;
  long size_bytes;
};

/// A block on the diagonal of lower triangular matrices, and its rows of the solutions.
struct DiagonalBlock {
  MatrixStrides a;
  MatrixStrides x;
  int rows;
  int sides;
};

/// A block has at most so many bytes in a row.
enum BlockLimits : int { block_row_bytes = 1024, block_threads = 256, block_sides = 8 };

enum CopyTile : int { copy_side = 32, copy_threads = 256 };

}  // namespace ferrule::shader
