// What the routines of linear algebra and their kernels share.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>

#include "ferrule/dtype.h"
#include "ferrule/small_vector.h"

namespace ferrule::detail {

/// After each, the parts of its result. Exported functions store these numbers.
enum class LinalgRoutine : std::uint8_t {
  Cholesky,     ///< The lower factor, from the lower triangle of a semi-definite matrix.
  SolveLower,   ///< The solution. Only that triangle is read.
  SolveUpper,   ///< The same.
  Solve,        ///< The solution.
  Lu,           ///< Both factors, the pivots, and the row of L for each row of the matrix.
  Determinant,  ///< Three numbers: it, its sign, and the logarithm of its magnitude.
  Cofactors,    ///< The determinant's gradient.
  Qr,           ///< Q and R, both thin.
  // These take complex64 too, and refuse NaN and infinities.
  Eigvalsh,  ///< The rising values, from the lower triangle.
  Eigh,      ///< Those and the vectors.
  Svdvals,   ///< The falling values.
  ThinSvd,   ///< Those, U and Vt.
  Svd,       ///< The same, with square bases.
  Eigvals,   ///< The values, in complex64.
  Eig,       ///< Those and the vectors.
};

/// A vector or a matrix in a problem's result.
struct LinalgPart {
  /// Indices are unsigned integers of the size of the result's dtype.
  enum class Form : std::uint8_t { Vector, Indices, ColumnMajor, RowMajor };

  Form form;
  std::int64_t rows;
  std::int64_t columns = 1;
};

/// `count` problems, each with a matrix of `rows` by `columns`, and for a solution one of `rows` by
/// `sides`. None has more elements than 32 bits can count.
struct LinalgShape {
  using enum LinalgRoutine;

  LinalgRoutine routine = Cholesky;
  Dtype dtype = Dtype::Float32;
  std::int64_t count = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t sides = 0;

  [[nodiscard]] bool is_triangular_solve() const {
    return routine == SolveLower || routine == SolveUpper;
  }
  [[nodiscard]] bool is_solve() const { return is_triangular_solve() || routine == Solve; }
  [[nodiscard]] bool is_spectral() const { return routine >= Eigvalsh; }
  [[nodiscard]] bool is_hermitian() const { return routine == Eigvalsh || routine == Eigh; }
  [[nodiscard]] bool is_svd() const { return routine >= Svdvals && routine <= Svd; }
  [[nodiscard]] bool is_general_eig() const { return routine >= Eigvals; }
  [[nodiscard]] bool has_vectors() const {
    return routine == Eigh || routine == ThinSvd || routine == Svd || routine == Eig;
  }
  [[nodiscard]] std::int64_t least() const { return std::min(rows, columns); }
  [[nodiscard]] std::int64_t most() const { return std::max(rows, columns); }
  [[nodiscard]] Dtype result_dtype() const { return is_general_eig() ? Dtype::Complex64 : dtype; }

  /// They lie one after another.
  [[nodiscard]] SmallVector<LinalgPart, 3> parts() const {
    using enum LinalgPart::Form;
    const LinalgPart whole{ColumnMajor, rows, columns};
    const LinalgPart values{Vector, least()};
    const LinalgPart left{ColumnMajor, rows, least()};
    const LinalgPart right{ColumnMajor, least(), columns};
    switch (routine) {
      case Cholesky:
      case Cofactors: return {whole};
      case SolveLower:
      case SolveUpper: return {{RowMajor, rows, sides}};
      case Solve: return {{ColumnMajor, rows, sides}};
      case Lu: return {whole, {Indices, least()}, {Indices, rows}};
      case Determinant: return {{Vector, 3}};
      case Qr: return {left, right};
      case Eigh:
      case Eig: return {values, whole};
      case ThinSvd: return {values, left, right};
      case Svd: return {values, {ColumnMajor, rows, rows}, {ColumnMajor, columns, columns}};
      default: return {values};
    }
  }
  /// Of one problem's result.
  [[nodiscard]] std::int64_t result_size() const {
    std::int64_t size = 0;
    for (const LinalgPart& part : parts()) size += part.rows * part.columns;
    return size;
  }

  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const LinalgShape&, const LinalgShape&) = default;
};

}  // namespace ferrule::detail
