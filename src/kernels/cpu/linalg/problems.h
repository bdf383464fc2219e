// The ways in which the CPU runs one problem of a batch.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/linalg_shape.h"
#include "kernels/cpu/linalg/team_routines.h"

namespace ferrule::detail::cpu {

/// The sizes in bytes of the areas of a problem's working memory.
using ScratchSizes = std::array<std::int64_t, 5>;

struct HostProblem {
  template <typename T>
  using Input = shader::Matrix<const T*, long>;

  template <typename T>
  [[nodiscard]] Input<T> matrix() const {
    return {static_cast<const T*>(a), a_strides.row, a_strides.column};
  }
  template <typename T>
  [[nodiscard]] Input<T> sides() const {
    return {static_cast<const T*>(b), b_strides.row, b_strides.column};
  }
  template <typename T>
  [[nodiscard]] T* result() const {
    return static_cast<T*>(out);
  }
  template <typename T>
  [[nodiscard]] T* scratch(std::size_t area) const {
    return static_cast<T*>(scratches[area]);
  }
  /// The first two areas are its numbers and its integers.
  template <typename T>
  [[nodiscard]] shader::Problem<T, T*, int*> for_team() const {
    return {rows,       columns,     side_count,    matrix<T>(),
            sides<T>(), result<T>(), scratch<T>(0), scratch<int>(1)};
  }

  const LinalgShape& shape;
  int rows;
  int columns;
  int side_count;
  const void* a;
  const void* b;
  shader::MatrixStrides a_strides;
  shader::MatrixStrides b_strides;
  void* out;
  std::array<void*, std::tuple_size_v<ScratchSizes>> scratches;
};

struct Method {
  shader::Fault (*run)(const HostProblem& problem);
  ScratchSizes scratch;
};

/// For a shape that has a team's routine.
Method small_matrix_method(const LinalgShape& shape);
/// LAPACK's, for the routines before and from `Eigvalsh` on. They throw BackendError without it.
Method elimination_method(const LinalgShape& shape);
Method spectral_method(const LinalgShape& shape);

/// Whether the pool's threads each take some of the right-hand sides, in the place of LAPACK's.
bool shares_sides(const LinalgShape& shape);

/// Copies a matrix of any layout to one whose columns are dense.
template <typename T>
void copy_to_columns(shader::Matrix<T*> to, HostProblem::Input<T> from, int rows, int columns);

/// LAPACK's working memory gets room for blocks of this many columns, beyond its documented least.
inline constexpr std::int64_t block_columns = 64;

}  // namespace ferrule::detail::cpu
