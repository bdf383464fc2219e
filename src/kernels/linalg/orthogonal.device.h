// Householder's QR, and Jacobi's methods for eigenvalues and singular values. See Note [Matrix
// teams].
#pragma once

#ifndef FERRULE_ON_HOST
#include "ferrule/gpu/matrices.h"
#endif

namespace ferrule::shader {

// These two go over the rows from `first` up to `end` of column j.

template <typename Team, typename Rectangle>
FERRULE_FUNCTION auto largest_in_column(Team team, Rectangle a, int first, int end, int j) {
  typename Team::Number largest = 0;
  for (int i = first + team.down(); i < end; i += Team::height)
    largest = larger(largest, math::fabs(a(i, j)));
  return largest_down(team, largest);
}

/// Measured by its `largest` element, no square leaves the range.
template <typename Team, typename Rectangle, typename T>
FERRULE_FUNCTION T length_of_column(Team team, Rectangle a, int first, int end, int j, T largest) {
  const T unit = unit_for(largest);
  const T factor = 1 / unit;
  T squares = 0;
  for (int i = first + team.down(); i < end; i += Team::height)
    squares += (a(i, j) * factor) * (a(i, j) * factor);
  return math::sqrt(sum_down(team, squares)) * unit;
}

/// Applies the reflector in column j of `a` to the columns of `x` from `first` up to `end`.
template <typename Team, typename Rectangle, typename Target, typename T>
FERRULE_FUNCTION void reflect(Team team, Rectangle a, int rows, int j, T scale, Target x, int first,
                              int end) {
  for (; first < end && scale != 0; first += Team::width) {
    const int k = first + team.across();
    const int last = k < end ? rows : 0;
    T dot = 0;
    for (int i = j + team.down(); i < last; i += Team::height)
      dot += (i == j ? T(1) : T(a(i, j))) * x(i, k);
    dot = sum_down(team, dot) * scale;
    for (int i = j + team.down(); i < last; i += Team::height)
      x(i, k) -= (i == j ? T(1) : T(a(i, j))) * dot;
  }
  team.sync();
}

/// As geqrf, with its signs.
template <typename Team, typename Rectangle, typename Column>
FERRULE_FUNCTION void factor_qr(Team team, Rectangle a, int rows, int columns, Column scales) {
  using T = typename Team::Number;
  for (int j = 0; j < smaller(rows, columns); ++j) {
    const T head = a(j, j);
    const T below = largest_in_column(team, a, j + 1, rows, j);
    const T length = length_of_column(team, a, j, rows, j, larger(below, math::fabs(head)));
    const T pivot = below == 0 ? head : -math::copysign(length, head);
    const T scale = below == 0 ? T(0) : (pivot - head) / pivot;
    team.sync();
    if (team.rank() == 0) scales(j, 0) = scale;
    for (int i = j + team.rank(); i < rows && below != 0; i += Team::size)
      a(i, j) = i == j ? pivot : a(i, j) / (head - pivot);
    team.sync();
    reflect(team, a, rows, j, scale, a, j + 1, columns);
  }
}

/// Multiplies `q`, which is diagonal, by the `count` reflectors of `a`.
template <typename Team, typename Rectangle, typename Column, typename Target>
FERRULE_FUNCTION void apply_reflectors(Team team, Rectangle a, Column scales, int count, Target q,
                                       int rows, int columns) {
  using T = typename Team::Number;
  for (int j = count - 1; j >= 0; --j) reflect(team, a, rows, j, T(scales(j, 0)), q, j, columns);
}

template <typename Team, typename Problem>
FERRULE_FUNCTION Fault run_qr(Team team, Problem problem) {
  using T = typename Team::Number;
  const int rows = problem.rows;
  const int columns = problem.columns;
  const int least = smaller(rows, columns);
  const auto a = problem.take(rows, columns);
  const auto q = problem.take(rows, least);
  const auto scales = problem.take(least, 1);
  for (int j = team.across(); j < least; j += Team::width) {
    for (int i = team.down(); i < rows; i += Team::height) q(i, j) = i == j ? 1 : 0;
  }
  load_matrix(team, a, problem.a, rows, columns);
  factor_qr(team, a, rows, columns, scales);
  apply_reflectors(team, a, scales, least, q, rows, least);
  copy_matrix(team, problem.next_part(rows, least), q, rows, least);
  const auto r = problem.next_part(least, columns);
  for (int j = team.across(); j < columns; j += Team::width) {
    for (int i = team.down(); i < least; i += Team::height) r(i, j) = i <= j ? T(a(i, j)) : T(0);
  }
  return Fault::None;
}

/// Divides a matrix by a power of two, so that no square leaves the range, and gives that. It is 0
/// if an element is not finite.
template <typename Team, typename Rectangle>
FERRULE_FUNCTION auto normalize(Team team, Rectangle a, int rows, int columns) {
  using T = typename Team::Number;
  T largest = 0;
  for (int j = team.across(); j < columns; j += Team::width) {
    for (int i = team.down(); i < rows; i += Team::height)
      largest = larger(largest, math::fabs(a(i, j)));
  }
  largest = team.largest(largest);
  const T unit = unit_for(largest);
  const T factor = 1 / unit;
  for (int j = team.across(); j < columns; j += Team::width) {
    for (int i = team.down(); i < rows; i += Team::height) a(i, j) *= factor;
  }
  team.sync();
  return is_finite(largest) ? unit : T(0);
}

/// In a sweep each of n columns meets each other one, in rounds of pairs that share none.
struct Tournament {
  enum : int { most_sweeps = 60 };
  struct Match {
    int p;
    int q;
  };

  int n;

  FERRULE_FUNCTION int rounds() const { return (n - 1) | 1; }
  FERRULE_FUNCTION int matches() const { return n / 2; }
  FERRULE_FUNCTION Match match(int round, int index) const {
    const int gap = index + n % 2;
    const int ahead = round + gap < rounds() ? round + gap : round + gap - rounds();
    return {ahead, gap == 0 ? n - 1 : round >= gap ? round - gap : round - gap + rounds()};
  }
};

/// In Rutishauser's form, whose rounding has no bias that would lengthen the vectors.
template <typename T>
struct Rotation {
  T sine;
  T half_tangent;

  FERRULE_FUNCTION T first(T p, T q) const { return p - sine * (q + half_tangent * p); }
  FERRULE_FUNCTION T second(T p, T q) const { return q + sine * (p - half_tangent * q); }
};

/// Of the rotation that makes the symmetric matrix (pp, pq; pq, qq) diagonal.
template <typename T>
FERRULE_FUNCTION T jacobi_tangent(T pp, T qq, T pq) {
  const T cotangent = (qq - pp) / (2 * pq);
  const T size = math::fabs(cotangent);
  const T secant = size * epsilon<T>() > 1 ? size : math::sqrt(size * size + 1);
  return math::copysign(1 / (size + secant), cotangent);
}

template <typename T>
FERRULE_FUNCTION Rotation<T> rotation_by(T tangent) {
  const T secant = math::sqrt(tangent * tangent + 1);
  return {tangent / secant, tangent / (secant + 1)};
}

template <typename Team, typename Rectangle, typename T>
FERRULE_FUNCTION void rotate_columns(Team team, Rectangle a, int rows, Tournament::Match match,
                                     Rotation<T> rotation) {
  for (int i = team.down(); i < rows && rotation.sine != 0; i += Team::height) {
    const T p = a(i, match.p);
    const T q = a(i, match.q);
    a(i, match.p) = rotation.first(p, q);
    a(i, match.q) = rotation.second(p, q);
  }
}

/// Lists the indices of `values` in their rising or falling order.
template <typename Team, typename Column, typename Integers>
FERRULE_FUNCTION void order_values(Team team, Column values, int n, bool falls, Integers order) {
  for (int i = team.rank(); i < n; i += Team::size) {
    int place = 0;
    for (int k = 0; k < n; ++k)
      place += (values(k, 0) == values(i, 0) ? k < i : (values(k, 0) < values(i, 0)) != falls);
    order[place] = i;
  }
  team.sync();
}

/// One round on a symmetric matrix, which may have more rows below it. A row of `plans` gets a
/// match's rotation, and the two diagonal elements after it. Gives 1 if this thread planned any.
template <typename Team, typename Rectangle>
FERRULE_FUNCTION auto rotate_symmetric(Team team, Rectangle a, int rows, Tournament tournament,
                                       int round, Rectangle plans) {
  using T = typename Team::Number;
  T has_turned = 0;
  for (int index = team.rank(); index < tournament.matches(); index += Team::size) {
    const Tournament::Match match = tournament.match(round, index);
    const T pp = a(match.p, match.p);
    const T qq = a(match.q, match.q);
    const T pq = a(match.p, match.q);
    const T square = epsilon<T>() * epsilon<T>();
    plans(index, 0) = 0;
    if (pq * pq <= square * larger(math::fabs(pp * qq) / 4, square)) continue;
    const T tangent = jacobi_tangent(pp, qq, pq);
    const Rotation<T> rotation = rotation_by(tangent);
    plans(index, 0) = rotation.sine;
    plans(index, 1) = rotation.half_tangent;
    plans(index, 2) = pp - tangent * pq;
    plans(index, 3) = qq + tangent * pq;
    has_turned = 1;
  }
  team.sync();
  for (int side = 0; side < 2; ++side) {
    for (int index = team.across(); index < tournament.matches(); index += Team::width) {
      if (plans(index, 0) == 0) continue;
      const Tournament::Match match = tournament.match(round, index);
      const Rotation<T> rotation = {plans(index, 0), plans(index, 1)};
      if (side == 0) {
        rotate_columns(team, a, rows, match, rotation);
        continue;
      }
      for (int j = team.down(); j < tournament.n; j += Team::height) {
        const T p = a(match.p, j);
        const T q = a(match.q, j);
        const bool is_own = j == match.p || j == match.q;
        a(match.p, j) = !is_own ? rotation.first(p, q) : j == match.p ? T(plans(index, 2)) : T(0);
        a(match.q, j) = !is_own ? rotation.second(p, q) : j == match.q ? T(plans(index, 3)) : T(0);
      }
    }
    team.sync();
  }
  return has_turned;
}

/// The vectors lie below the matrix, and so turn with its columns.
template <typename Team, typename Problem>
FERRULE_FUNCTION Fault run_eigh(Team team, Problem problem, bool has_vectors) {
  using T = typename Team::Number;
  const int n = problem.rows;
  const int rows = has_vectors ? 2 * n : n;
  const auto a = problem.take(rows, n);
  const auto plans = problem.take(n / 2, 4);
  load_matrix(team, a, problem.a, n, n);
  for (int j = team.across(); j < n; j += Team::width) {
    for (int i = team.down(); i < j; i += Team::height) a(i, j) = a(j, i);
  }
  team.sync();
  if (has_vectors) set_identity(team, a.from(n, 0), n);
  const T unit = normalize(team, a, n, n);
  if (unit == 0) return Fault::NotFinite;
  const Tournament tournament = {n};
  for (int sweep = 0;; ++sweep) {
    if (sweep == Tournament::most_sweeps) return Fault::NoConvergence;
    T turned = 0;
    for (int round = 0; round < tournament.rounds(); ++round)
      turned += rotate_symmetric(team, a, rows, tournament, round, plans);
    if (team.largest(turned) == 0) break;
  }
  auto diagonal = a;
  diagonal.row += a.column;
  order_values(team, diagonal, n, false, problem.integers);
  const auto values = problem.next_part(n, 1);
  for (int i = team.rank(); i < n; i += Team::size)
    values(i, 0) = diagonal(problem.integers[i], 0) * unit;
  const auto vectors = reordered(a.from(n, 0), problem.integers);
  if (has_vectors) copy_matrix(team, problem.next_part(n, n), vectors, n, n);
  return Fault::None;
}

/// Hestenes's method: rotates columns until their first `height` elements are orthogonal.
template <typename Team, typename Rectangle>
FERRULE_FUNCTION bool orthogonalize(Team team, Rectangle a, int height, int rows, int columns) {
  using T = typename Team::Number;
  const Tournament tournament = {columns};
  const T tolerance = epsilon<T>() * math::sqrt(T(height));
  const T negligible = epsilon<T>() * epsilon<T>() * epsilon<T>() * epsilon<T>();
  for (int sweep = 0; sweep < Tournament::most_sweeps; ++sweep) {
    T has_turned = 0;
    for (int round = 0; round < tournament.rounds(); ++round) {
      for (int first = 0; first < tournament.matches(); first += Team::width) {
        const int index = first + team.across();
        const Tournament::Match match = tournament.match(round, index);
        T pp = 0;
        T qq = 0;
        T pq = 0;
        for (int i = team.down(); i < height && index < tournament.matches(); i += Team::height) {
          pp += a(i, match.p) * a(i, match.p);
          qq += a(i, match.q) * a(i, match.q);
          pq += a(i, match.p) * a(i, match.q);
        }
        pp = sum_down(team, pp);
        qq = sum_down(team, qq);
        pq = sum_down(team, pq);
        if (smaller(pp, qq) <= negligible ||
            math::fabs(pq) <= tolerance * math::sqrt(pp) * math::sqrt(qq))
          continue;
        rotate_columns(team, a, rows, match, rotation_by(jacobi_tangent(pp, qq, pq)));
        has_turned = 1;
      }
      team.sync();
    }
    if (team.largest(has_turned) == 0) return true;
  }
  return false;
}

template <typename T>
struct ComplexParts {
  T real;
  T imaginary;
};

/// For a real matrix, geev gives a conjugate pair of vectors as a real and an imaginary column.
/// `side` is the imaginary part of value j.
template <typename Square, typename T>
FERRULE_FUNCTION ComplexParts<T> eigenvector_element(Square columns, T side, int i, int j) {
  if (side > 0) return {columns(i, j), columns(i, j + 1)};
  if (side < 0) return {columns(i, j - 1), -columns(i, j)};
  return {columns(i, j), 0};
}

enum class Bases { None, Thin, Square };

/// A wide matrix goes as its transpose. The right basis lies below the matrix, and turns with its
/// columns. The left one is the Q of those, which is whole even where some of them vanish.
template <typename Team, typename Problem>
FERRULE_FUNCTION Fault run_svd(Team team, Problem problem, Bases bases) {
  using T = typename Team::Number;
  const bool is_wide = problem.rows < problem.columns;
  const int least = smaller(problem.rows, problem.columns);
  const int most = problem.rows + problem.columns - least;
  const int rows = bases == Bases::None ? most : most + least;
  const auto a = problem.take(rows, least);
  const auto lengths = problem.take(least, 1);
  load_matrix(team, a, problem.a.transposed(is_wide), most, least);
  if (bases != Bases::None) set_identity(team, a.from(most, 0), least);
  const T unit = normalize(team, a, most, least);
  if (unit == 0) return Fault::NotFinite;
  if (!orthogonalize(team, a, most, rows, least)) return Fault::NoConvergence;
  for (int first = 0; first < least; first += Team::width) {
    const int j = first + team.across();
    const int end = j < least ? most : 0;
    const T length = length_of_column(team, a, 0, end, j, largest_in_column(team, a, 0, end, j));
    if (j < least && team.down() == 0) lengths(j, 0) = length * unit;
  }
  team.sync();
  order_values(team, lengths, least, true, problem.integers);
  const auto values = problem.next_part(least, 1);
  for (int i = team.rank(); i < least; i += Team::size)
    values(i, 0) = lengths(problem.integers[i], 0);
  if (bases == Bases::None) return Fault::None;

  const auto left = reordered(a, problem.integers);
  const auto right = reordered(a.from(most, 0), problem.integers);
  const int count = bases == Bases::Square ? most : least;
  const auto q = problem.take(most, count);
  const auto scales = problem.take(least, 1);
  factor_qr(team, left, most, least, scales);
  for (int j = team.across(); j < count; j += Team::width) {
    const T sign = j < least && left(j, j) < 0 ? -1 : 1;
    for (int i = team.down(); i < most; i += Team::height) q(i, j) = i == j ? sign : T(0);
  }
  team.sync();
  apply_reflectors(team, left, scales, least, q, most, count);
  const auto u = problem.next_part(problem.rows, is_wide ? least : count);
  const auto v = problem.next_part(is_wide ? count : least, problem.columns).transposed();
  copy_matrix(team, is_wide ? v : u, q, most, count, is_wide);
  copy_matrix(team, is_wide ? u : v, right, least, least, !is_wide);
  return Fault::None;
}

}  // namespace ferrule::shader
