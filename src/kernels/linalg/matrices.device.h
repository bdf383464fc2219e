// Views of matrices, and the threads that work on one together.
//
// Note [Matrix teams]
// The routines of elimination.device.h and orthogonal.device.h are written once, for the CPU and
// the GPUs, and only the latter follow their includes. A *team* runs one problem. It is `height` by
// `width` threads: a single one, a warp or a threadgroup. The `height` threads that share a column
// are lanes of one warp, and trade values through `partner`. All of a team calls each function
// together, and sees what that wrote once it returns.
#pragma once

#ifndef FERRULE_ON_HOST
#include "ferrule/gpu/backend.h"
#include "ferrule/gpu/linalg_parameters.h"
#endif

namespace ferrule::shader {

template <typename Pointer, typename Stride = int>
struct Matrix {
  Pointer data;
  Stride row;
  Stride column;

  FERRULE_FUNCTION decltype(auto) operator()(int i, int j) const {
    return data[i * row + j * column];
  }
  FERRULE_FUNCTION Matrix from(int i, int j) const {
    return {data + (i * row + j * column), row, column};
  }
  FERRULE_FUNCTION Matrix transposed(bool turns = true) const {
    return {data, turns ? column : row, turns ? row : column};
  }
};

/// A matrix with its columns in another order.
template <typename Whole, typename Integers>
struct Reordered {
  Whole whole;
  Integers order;

  FERRULE_FUNCTION decltype(auto) operator()(int i, int j) const { return whole(i, order[j]); }
};

template <typename Whole, typename Integers>
FERRULE_FUNCTION Reordered<Whole, Integers> reordered(Whole whole, Integers order) {
  return {whole, order};
}

template <typename T>
struct SoloTeam {
  using Number = T;
  enum : int { height = 1, width = 1, size = 1 };

  FERRULE_FUNCTION int rank() const { return 0; }
  FERRULE_FUNCTION int down() const { return 0; }
  FERRULE_FUNCTION int across() const { return 0; }
  FERRULE_FUNCTION void sync() const {}
  /// The value of the thread whose `down` differs by `mask`.
  template <typename Value>
  FERRULE_FUNCTION Value partner(Value value, int /*mask*/) const {
    return value;
  }
  /// Of all the team's values, as `larger` has it. It is a `sync` too.
  FERRULE_FUNCTION T largest(T value) const { return value; }
};

/// One problem of a batch, with the working memory that `team_workspace` counts for it.
template <typename T, typename Numbers, typename Integers>
struct Problem {
  int rows;
  int columns;
  int sides;
  Matrix<FERRULE_DEVICE const T*, long> a;
  Matrix<FERRULE_DEVICE const T*, long> b;
  FERRULE_DEVICE T* out;
  Numbers numbers;
  Integers integers;

  /// Columns lie an odd count apart, so that a row is spread over the banks of shared memory.
  FERRULE_FUNCTION Matrix<Numbers> take(int height, int width) {
    const Matrix<Numbers> taken = {numbers, 1, height | 1};
    numbers += long(height | 1) * width;
    return taken;
  }
  FERRULE_FUNCTION Matrix<Numbers> take_row_major(int height, int width) {
    return take(width, height).transposed();
  }
  /// Of the result, in column-major order.
  FERRULE_FUNCTION Matrix<FERRULE_DEVICE T*> next_part(int height, int width) {
    const Matrix<FERRULE_DEVICE T*> part = {out, 1, height};
    out += long(height) * width;
    return part;
  }
};

/// NaN wins.
template <typename T>
FERRULE_FUNCTION T larger(T a, T b) {
  return b > a || b != b ? b : a;
}

template <typename T>
struct FloatBits {
  enum : int { fraction = sizeof(T) == 8 ? 52 : 23, bias = sizeof(T) == 8 ? 1023 : 127 };
};

/// The exponent is that of a normal number.
template <typename T>
FERRULE_FUNCTION T power_of_two(int exponent) {
  return bit_cast<T>(Word<T>(exponent + FloatBits<T>::bias) << FloatBits<T>::fraction);
}

template <typename T>
FERRULE_FUNCTION T epsilon() {
  return power_of_two<T>(-FloatBits<T>::fraction);
}

template <typename T>
FERRULE_FUNCTION bool is_finite(T x) {
  return x - x == 0;
}

/// As `ilogb`, but 0 for zeros, infinities and NaN.
template <typename T>
FERRULE_FUNCTION int exponent_of(T x) {
  if (x == 0 || !is_finite(x)) return 0;
  const int lift = math::fabs(x) < 1 ? 64 : 0;
  const Word<T> bits = bit_cast<Word<T>>(math::fabs(x) * power_of_two<T>(lift));
  return int(bits >> FloatBits<T>::fraction) - FloatBits<T>::bias - lift;
}

FERRULE_FUNCTION int clamped(int value, int limit) {
  return value < -limit ? -limit : value > limit ? limit : value;
}

/// As `ldexp`.
template <typename T>
FERRULE_FUNCTION T times_power_of_two(T x, int exponent) {
  const int first = clamped(exponent, FloatBits<T>::bias - 1);
  const int second = clamped(exponent - first, FloatBits<T>::bias - 1);
  const int third = clamped(exponent - first - second, FloatBits<T>::bias - 1);
  return x * power_of_two<T>(first) * power_of_two<T>(second) * power_of_two<T>(third);
}

/// A power of two near `size`, whose inverse is a normal number too.
template <typename T>
FERRULE_FUNCTION T unit_for(T size) {
  return power_of_two<T>(clamped(exponent_of(size), FloatBits<T>::bias - 1));
}

/// Over the threads that share a column.
template <typename Team, typename T>
FERRULE_FUNCTION T sum_down(Team team, T value) {
  for (int mask = 1; mask < Team::height; mask *= 2) value += team.partner(value, mask);
  return value;
}

template <typename Team, typename T>
FERRULE_FUNCTION T largest_down(Team team, T value) {
  for (int mask = 1; mask < Team::height; mask *= 2)
    value = larger(value, team.partner(value, mask));
  return value;
}

/// Neighbouring threads go along rows if `by_rows`, as suits a row-major matrix in a buffer.
template <typename Team, typename To, typename From>
FERRULE_FUNCTION void copy_matrix(Team team, To to, From from, int rows, int columns,
                                  bool by_rows = false) {
  if (by_rows && Team::size > 1) {
    for (int i = team.across(); i < rows; i += Team::width) {
      for (int j = team.down(); j < columns; j += Team::height) to(i, j) = from(i, j);
    }
  } else {
    for (int j = team.across(); j < columns; j += Team::width) {
      for (int i = team.down(); i < rows; i += Team::height) to(i, j) = from(i, j);
    }
  }
  team.sync();
}

template <typename Team, typename To, typename From>
FERRULE_FUNCTION void load_matrix(Team team, To to, From from, int rows, int columns) {
  copy_matrix(team, to, from, rows, columns, from.row != 1);
}

template <typename Team, typename Square>
FERRULE_FUNCTION void set_identity(Team team, Square a, int n) {
  for (int j = team.across(); j < n; j += Team::width) {
    for (int i = team.down(); i < n; i += Team::height) a(i, j) = i == j ? 1 : 0;
  }
  team.sync();
}

}  // namespace ferrule::shader
