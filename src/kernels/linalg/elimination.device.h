// Cholesky's and Gauss's eliminations, and what comes from them. See Note [Matrix teams].
#pragma once

#ifndef FERRULE_ON_HOST
#include "ferrule/gpu/matrices.h"

#define FERRULE_UNROLL_BY_8 _Pragma("unroll 8")
#endif

namespace ferrule::shader {

/// Takes the first `count` products of row i of `a` and column k of `x` from `rest`.
template <typename Team, typename Left, typename Right>
FERRULE_FUNCTION auto minus_dot(typename Team::Number rest, Left a, int i, Right x, int k,
                                int count) {
  if constexpr (Team::size == 1) {  // Its loops are unrolled whole, or not at all.
    for (int j = 0; j < count; ++j) rest -= a(i, j) * x(j, k);
  } else {
    FERRULE_UNROLL_BY_8
    for (int j = 0; j < count; ++j) rest -= a(i, j) * x(j, k);
  }
  return rest;
}

/// Takes column j of `a` times row j of `x` from the rows from `top` up to `bottom`, from column
/// `first` on. A thread loads four elements before it stores any, so that it waits for them
/// together.
template <typename Team, typename Left, typename Right>
FERRULE_FUNCTION void eliminate(Team team, Left a, int j, Right x, int top, int bottom, int first,
                                int columns) {
  using T = typename Team::Number;
  constexpr int together = Team::size > 1 ? 4 : 1;
  for (int k = first + team.across(); k < columns; k += together * Team::width) {
    int own[together];
    T factors[together];
    for (int c = 0; c < together; ++c) {
      own[c] = k + c * Team::width < columns ? k + c * Team::width : k;
      factors[c] = x(j, own[c]);
    }
    for (int i = top + team.down(); i < bottom; i += Team::height) {
      T rests[together];
      for (int c = 0; c < together; ++c) rests[c] = x(i, own[c]) - a(i, j) * factors[c];
      for (int c = 0; c < together; ++c) x(i, own[c]) = rests[c];
    }
  }
  team.sync();
}

/// Takes the columns before it out of column j, and clears it above the diagonal.
template <typename Team, typename Square>
FERRULE_FUNCTION void update_column(Team team, Square a, int n, int j) {
  using T = typename Team::Number;
  for (int i = team.rank(); i < n; i += Team::size)
    a(i, j) = i < j ? T(0) : minus_dot<Team>(a(i, j), a, i, a.transposed(), j, j);
  team.sync();
}

/// A column whose pivot is not above `noise` becomes zeros. It gives false if that leaves out an
/// element above `most_left_over`.
template <typename Team, typename Square, typename T>
FERRULE_FUNCTION bool factor_cholesky(Team team, Square a, int n, T noise, T most_left_over) {
  for (int j = 0; j < n; ++j) {
    update_column(team, a, n, j);
    const T pivot = a(j, j);
    const bool is_positive = pivot > noise;
    if (!is_positive) {
      T left_over = 0;
      for (int i = j + team.rank(); i < n; i += Team::size)
        left_over = larger<T>(left_over, math::fabs(a(i, j)));
      if (!(team.largest(left_over) <= most_left_over)) return false;
    }
    team.sync();
    const T root = math::sqrt(pivot);
    for (int i = j + team.rank(); i < n; i += Team::size)
      a(i, j) = !is_positive ? T(0) : i == j ? root : a(i, j) / root;
    team.sync();
  }
  return true;
}

/// For a matrix that is not positive definite: pivots within rounding of 0 count as 0.
template <typename Team, typename Square, typename Input>
FERRULE_FUNCTION Fault factor_semidefinite(Team team, Square a, Input given, int n) {
  using T = typename Team::Number;
  load_matrix(team, a, given, n, n);
  T largest = 0;
  for (int j = team.rank(); j < n; j += Team::size) largest = larger<T>(largest, a(j, j));
  largest = team.largest(largest);
  const T noise = largest * epsilon<T>() * T(n);
  return factor_cholesky(team, a, n, noise, math::sqrt(noise) * math::sqrt(largest))
             ? Fault::None
             : Fault::NotSemidefinite;
}

/// The first of the largest elements of column j, from the diagonal down.
template <typename Team, typename Rectangle>
FERRULE_FUNCTION int find_pivot(Team team, Rectangle a, int rows, int j) {
  using T = typename Team::Number;
  T best = -1;
  int row = j;
  for (int i = j + team.down(); i < rows; i += Team::height) {
    const T size = math::fabs(a(i, j));
    row = size > best ? i : row;
    best = size > best ? size : best;
  }
  for (int mask = 1; mask < Team::height; mask *= 2) {
    const T size = team.partner(best, mask);
    const int other = team.partner(row, mask);
    row = size > best || (size == best && other < row) ? other : row;
    best = size > best ? size : best;
  }
  return row;
}

/// Of column k.
template <typename Rectangle>
FERRULE_FUNCTION void swap_elements(Rectangle a, int i, int other, int k) {
  const auto held = +a(i, k);
  a(i, k) = a(other, k);
  a(other, k) = held;
}

/// As getrf, with pivots that count from 0.
template <typename Team, typename Rectangle, typename Integers>
FERRULE_FUNCTION void factor_lu(Team team, Rectangle a, int rows, int columns, Integers pivots) {
  using T = typename Team::Number;
  for (int j = 0; j < smaller(rows, columns); ++j) {
    const int row = find_pivot(team, a, rows, j);
    const T pivot = a(row, j);
    team.sync();
    if (team.rank() == 0) pivots[j] = row;
    for (int k = team.rank(); k < columns; k += Team::size) swap_elements(a, j, row, k);
    team.sync();
    if (pivot == 0) continue;
    for (int i = j + 1 + team.rank(); i < rows; i += Team::size) a(i, j) /= pivot;
    team.sync();
    eliminate(team, a, j, a, j + 1, rows, j + 1, columns);
  }
}

/// Makes those of a library count from 0. With NaN in the matrix, some give one out of range.
template <typename Team, typename Integers>
FERRULE_FUNCTION void adopt_pivots(Team team, Integers pivots, int count, int rows) {
  for (int i = team.rank(); i < count; i += Team::size)
    pivots[i] = pivots[i] <= i ? i : smaller<int>(pivots[i], rows) - 1;
  team.sync();
}

/// The pivots, and then where they take each row.
template <typename Team, typename Integers, typename T>
FERRULE_FUNCTION void write_pivots(Team team, Integers pivots, int count, int rows,
                                   FERRULE_DEVICE T* out) {
  for (int i = team.rank(); i < rows; i += Team::size) {
    int place = i;
    for (int j = 0; j < count; ++j) {
      const int other = pivots[j];
      place = place == j ? other : place == other ? j : place;
    }
    auto indices = reinterpret_cast<FERRULE_DEVICE Word<T>*>(out);
    if (i < count) indices[i] = pivots[i];
    indices[long(count) + i] = place;
  }
}

enum class Triangle { Lower, UnitLower, Upper, UnitUpper };

/// Overwrites `x` with the solution.
template <typename Team, typename Square, typename Sides>
FERRULE_FUNCTION void substitute(Team team, Square a, Triangle triangle, Sides x, int n,
                                 int sides) {
  using T = typename Team::Number;
  const bool is_unit = triangle == Triangle::UnitLower || triangle == Triangle::UnitUpper;
  const bool is_upper = triangle >= Triangle::Upper;
  // A thread for each side needs no barriers, but few sides would leave most of them idle.
  const bool is_shared = Team::size > 1 && sides < 8;
  for (int known = 0; known < n; ++known) {
    const int j = is_upper ? n - 1 - known : known;
    const int first = is_upper && known > 0 ? j + 1 : 0;
    for (int k = team.rank(); k < sides; k += Team::size) {
      const T rest =
          minus_dot<Team>(x(j, k), a.from(0, first), j, x.from(first, 0), k, is_shared ? 0 : known);
      x(j, k) = is_unit ? rest : rest / a(j, j);
    }
    if (!is_shared) continue;
    team.sync();
    eliminate(team, a, j, x, is_upper ? 0 : j + 1, is_upper ? j : n, 0, sides);
  }
  team.sync();
}

template <typename Team, typename Square>
FERRULE_FUNCTION Fault check_diagonal(Team team, Square a, int n) {
  typename Team::Number has_zero = 0;
  for (int i = team.rank(); i < n; i += Team::size) has_zero += a(i, i) == 0 ? 1 : 0;
  return team.largest(has_zero) == 0 ? Fault::None : Fault::Singular;
}

template <typename Team, typename Problem>
FERRULE_FUNCTION Fault run_cholesky(Team team, Problem problem) {
  using T = typename Team::Number;
  const int n = problem.rows;
  const auto a = problem.take(n, n);
  load_matrix(team, a, problem.a, n, n);
  const Fault fault = factor_cholesky(team, a, n, T(0), T(-1))
                          ? Fault::None
                          : factor_semidefinite(team, a, problem.a, n);
  copy_matrix(team, problem.next_part(n, n), a, n, n);
  return fault;
}

template <typename Team, typename Problem>
FERRULE_FUNCTION Fault run_triangular_solve(Team team, Problem problem, Triangle triangle) {
  const int n = problem.rows;
  const auto a = problem.take(n, n);
  const auto x = problem.take_row_major(n, problem.sides);
  load_matrix(team, a, problem.a, n, n);
  load_matrix(team, x, problem.b, n, problem.sides);
  substitute(team, a, triangle, x, n, problem.sides);
  copy_matrix(team, problem.next_part(problem.sides, n).transposed(), x, n, problem.sides, true);
  return check_diagonal(team, a, n);
}

template <typename Team, typename Problem>
FERRULE_FUNCTION Fault run_solve(Team team, Problem problem) {
  const int n = problem.rows;
  const auto a = problem.take(n, n);
  const auto x = problem.take_row_major(n, problem.sides);
  load_matrix(team, a, problem.a, n, n);
  load_matrix(team, x, problem.b, n, problem.sides);
  factor_lu(team, a, n, n, problem.integers);
  for (int k = team.rank(); k < problem.sides; k += Team::size) {
    for (int i = 0; i < n; ++i) swap_elements(x, i, problem.integers[i], k);
  }
  team.sync();
  substitute(team, a, Triangle::UnitLower, x, n, problem.sides);
  substitute(team, a, Triangle::Upper, x, n, problem.sides);
  copy_matrix(team, problem.next_part(n, problem.sides), x, n, problem.sides);
  return check_diagonal(team, a, n);
}

template <typename Team, typename Problem>
FERRULE_FUNCTION Fault run_lu(Team team, Problem problem) {
  const int rows = problem.rows;
  const int columns = problem.columns;
  const auto a = problem.take(rows, columns);
  load_matrix(team, a, problem.a, rows, columns);
  factor_lu(team, a, rows, columns, problem.integers);
  copy_matrix(team, problem.next_part(rows, columns), a, rows, columns);
  write_pivots(team, problem.integers, smaller(rows, columns), rows, problem.out);
  return Fault::None;
}

}  // namespace ferrule::shader
