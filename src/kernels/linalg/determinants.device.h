// Determinants, and their gradients: the cofactors. See Note [Matrix teams].
#pragma once

#ifndef FERRULE_ON_HOST
#include "ferrule/gpu/elimination.h"
#endif

namespace ferrule::shader {

/// A product whose exponent is kept apart, so that it never leaves the range.
template <typename T>
struct LongProduct {
  T fraction;
  int exponent;

  FERRULE_FUNCTION void multiply(T factor) {
    const int own = exponent_of(factor);
    fraction *= times_power_of_two(factor, -own);
    const bool carries = math::fabs(fraction) >= 2;
    fraction *= carries ? T(0.5F) : T(1);
    exponent += own + (carries ? 1 : 0);
  }
  /// Times `factor` * 2^shift.
  FERRULE_FUNCTION T value(T factor, int shift) const {
    return times_power_of_two(fraction * factor, exponent + shift);
  }

  template <typename Square>
  FERRULE_FUNCTION void multiply_by_diagonal(Square a, int n) {
    for (int i = 0; i < n; ++i) multiply(a(i, i));
  }
  template <typename Integers>
  FERRULE_FUNCTION void multiply_by_parity(Integers pivots, int n) {
    for (int i = 0; i < n; ++i) fraction = pivots[i] == i ? fraction : -fraction;
  }
};

/// If a matrix has extreme elements, its rows and then its columns are divided by powers of two.
/// Their 2n exponents go to `shifts`.
template <typename Team, typename Square, typename Integers>
FERRULE_FUNCTION void equilibrate(Team team, Square a, int n, Integers shifts) {
  using T = typename Team::Number;
  T has_extremes = 0;
  for (int j = team.across(); j < n; j += Team::width) {
    for (int i = team.down(); i < n; i += Team::height) {
      const T size = math::fabs(a(i, j));
      if (size != 0 && !(size > power_of_two<T>(-40) && size < power_of_two<T>(40)))
        has_extremes = 1;
    }
  }
  for (int line = team.rank(); line < 2 * n; line += Team::size) shifts[line] = 0;
  if (team.largest(has_extremes) == 0) return;
  for (int first = 0; first < 2 * n; first += n) {
    const Square lines = a.transposed(first != 0);
    for (int line = team.rank(); line < n; line += Team::size) {
      bool has_any = false;
      for (int k = 0; k < n; ++k) {
        const T x = lines(line, k);
        if (x == 0 || !is_finite(x)) continue;
        const int exponent = exponent_of(x) - (first == 0 ? 0 : int(shifts[k]));
        if (!has_any || exponent > shifts[first + line]) shifts[first + line] = exponent;
        has_any = true;
      }
    }
    team.sync();
  }
  for (int j = team.across(); j < n; j += Team::width) {
    for (int i = team.down(); i < n; i += Team::height)
      a(i, j) = times_power_of_two<T>(a(i, j), -shifts[i] - shifts[n + j]);
  }
  team.sync();
}

/// What the determinant has beside the diagonal of U. `integers` has the shifts, then the pivots.
template <typename T, typename Integers>
FERRULE_FUNCTION LongProduct<T> outer_factors(Integers integers, int n) {
  LongProduct<T> product = {1, 0};
  for (int line = 0; line < 2 * n; ++line) product.exponent += integers[line];
  product.multiply_by_parity(integers + 2 * n, n);
  return product;
}

template <typename Team, typename Square, typename Integers, typename T>
FERRULE_FUNCTION void write_determinant(Team team, Square lu, int n, Integers integers,
                                        FERRULE_DEVICE T* out) {
  if (team.rank() != 0) return;
  LongProduct<T> product = outer_factors<T>(integers, n);
  product.multiply_by_diagonal(lu, n);
  const T size = math::fabs(product.fraction);
  // The logarithm of a value near 1 is taken whole, as a sum would cancel.
  const int near = clamped(product.exponent, 1);
  out[0] = product.value(1, 0);
  out[1] = size > 0 ? math::copysign(T(1), product.fraction) : size;
  out[2] = math::log(size * power_of_two<T>(near)) + T(product.exponent - near) * math::log(T(2));
}

template <typename Team, typename Problem>
FERRULE_FUNCTION Fault run_determinant(Team team, Problem problem) {
  const int n = problem.rows;
  const auto lu = problem.take(n, n);
  load_matrix(team, lu, problem.a, n, n);
  equilibrate(team, lu, n, problem.integers);
  factor_lu(team, lu, n, n, problem.integers + 2 * n);
  write_determinant(team, lu, n, problem.integers, problem.out);
  return Fault::None;
}

/// The first and the last zero on a diagonal. `last` is -1 if there is none.
struct ZeroPivots {
  int first;
  int last;
};

/// For a singular U: its minor without the row of the last zero pivot and the column of the first.
/// The zero pivots become ones.
template <typename Team, typename Square, typename Integers, typename T>
FERRULE_FUNCTION LongProduct<T> times_minor(Team team, LongProduct<T> product, Square lu, int n,
                                            ZeroPivots zeros, Square rest, Integers pivots) {
  for (int j = team.across(); j < n - 1; j += Team::width) {
    for (int i = team.down(); i < n - 1; i += Team::height) {
      const int row = i < zeros.last ? i : i + 1;
      const int column = j < zeros.first ? j : j + 1;
      rest(i, j) = row <= column ? T(lu(row, column)) : T(0);
    }
  }
  team.sync();
  if (n > 1) factor_lu(team, rest, n - 1, n - 1, pivots);
  product.multiply_by_parity(pivots, n - 1);
  product.multiply_by_diagonal(rest, n - 1);
  product.multiply((zeros.first + zeros.last) % 2 == 0 ? 1 : -1);
  for (int i = team.rank(); i < n; i += Team::size) lu(i, i) += lu(i, i) == 0 ? 1 : 0;
  team.sync();
  return product;
}

/// With P A = L U, the cofactors are det(P) P' inv(L') adj(U)'. If U is regular, adj(U) is its
/// determinant times its inverse. Otherwise adj(U) is its null vector on the right, times that on
/// the left, times one minor; and the inverse of U with ones for its zero pivots holds those
/// vectors.
template <typename Team, typename Problem>
FERRULE_FUNCTION Fault run_cofactors(Team team, Problem problem) {
  using T = typename Team::Number;
  const int n = problem.rows;
  const auto lu = problem.take(n, n);
  const auto spare = problem.take_row_major(n, n);
  const auto x = problem.take_row_major(n, n);
  const auto shifts = problem.integers;
  const auto pivots = shifts + 2 * n;
  load_matrix(team, lu, problem.a, n, n);
  equilibrate(team, lu, n, shifts);
  factor_lu(team, lu, n, n, pivots);
  ZeroPivots zeros = {n, -1};
  for (int i = 0; i < n; ++i) {
    if (lu(i, i) == 0) zeros = {smaller(zeros.first, i), i};
  }
  LongProduct<T> product = outer_factors<T>(shifts, n);
  if (zeros.last < 0) {
    product.multiply_by_diagonal(lu, n);
  } else {
    product = times_minor(team, product, lu, n, zeros, spare.transposed(), pivots + n);
  }
  const auto inverse = zeros.last < 0 ? x : spare;
  set_identity(team, inverse, n);
  substitute(team, lu.transposed(), Triangle::Lower, inverse, n, n);
  if (zeros.last >= 0) {
    for (int j = team.across(); j < n; j += Team::width) {
      for (int i = team.down(); i < n; i += Team::height)
        x(i, j) = inverse(i, zeros.last) * inverse(zeros.first, j);
    }
    team.sync();
  }
  substitute(team, lu.transposed(), Triangle::UnitUpper, x, n, n);
  for (int j = team.rank(); j < n; j += Team::size) {
    for (int i = n - 1; i >= 0; --i) swap_elements(x, i, pivots[i], j);
    for (int i = 0; i < n; ++i)
      x(i, j) = product.fraction == 0 ? T(0) : product.value(x(i, j), -shifts[i] - shifts[n + j]);
  }
  team.sync();
  copy_matrix(team, problem.next_part(n, n), x, n, n);
  return Fault::None;
}

}  // namespace ferrule::shader
