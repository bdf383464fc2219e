// What the host tells the kernels of linear algebra, and they tell it. Both compile this file.
#pragma once

namespace ferrule::shader {

/// Why a matrix has no result.
enum class Fault : int { None, Singular, NotSemidefinite, NotFinite, NoConvergence };

/// In elements.
struct MatrixStrides {
  long batch;
  long row;
  long column;
};

struct MatrixBatch {
  long count;
  MatrixStrides a;
  MatrixStrides b;
  long result_size;
  int rows;
  int columns;
  int sides;
};

}  // namespace ferrule::shader
