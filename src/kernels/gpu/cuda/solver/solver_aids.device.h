// What cuSOLVER needs done before its calls and after them.
#pragma once

#include "ferrule/gpu/matrix_teams.h"
#include "ferrule/gpu/solver_parameters.h"

namespace ferrule::shader {

template <typename T>
struct CopyMemory {
  T tile[copy_side][copy_side + 1];
};

template <typename T>
FERRULE_FUNCTION T prepared(T x, const MatrixCopy& copy, int64* fault) {
  bool is_sound;
  if constexpr (is_complex<T>) {
    if (copy.conjugates) x.imag = -x.imag;
    is_sound = is_finite(x.real) && is_finite(x.imag);
  } else {
    is_sound = is_finite(x);
  }
  if (is_sound || !copy.checks) return x;
  *fault = int64(Fault::NotFinite);
  return T();
}

/// A threadgroup takes a tile, which it reads along the axis that is dense.
template <typename T>
FERRULE_FUNCTION void copy_matrices(Context context, CopyMemory<T>& memory, const T* from, T* to,
                                    int64* fault, const MatrixCopy& copy) {
  constexpr int step = copy_threads / copy_side;
  const uint32 down = (copy.rows + copy_side - 1) / copy_side;
  const uint32 across = (copy.columns + copy_side - 1) / copy_side;
  const uint32 tile = context.group_index().x;
  const int top = tile % down * copy_side;
  const int left = tile / down % across * copy_side;
  from += tile / down / across * copy.from.batch;
  to += tile / down / across * copy.to_batch;
  const int lane = context.thread_index().x % copy_side;
  const int first = context.thread_index().x / copy_side;
  const bool by_rows = copy.from.row != 1;
#pragma unroll
  for (int line = first; line < copy_side; line += step) {
    const int i = top + (by_rows ? line : lane);
    const int j = left + (by_rows ? lane : line);
    const bool is_kept = copy.kept == Kept::All || (copy.kept == Kept::Lower ? i >= j : i <= j);
    memory.tile[j - left][i - top] =
        is_kept && i < copy.rows && j < copy.columns
            ? prepared(from[i * copy.from.row + j * copy.from.column], copy, fault)
            : T();
  }
  context.barrier();
#pragma unroll
  for (int line = first; line < copy_side; line += step) {
    if (top + lane < copy.rows && left + line < copy.columns)
      to[top + lane + int64(left + line) * copy.to_column] = memory.tile[line][lane];
  }
}

/// A problem's scratch memory.
struct SolverWork {
  uint8* start;
  SolverScratch parts;

  FERRULE_FUNCTION int info() const { return *at<int>(parts.info); }
  FERRULE_FUNCTION int* integers() const { return at<int>(parts.integers); }
  template <typename T>
  FERRULE_FUNCTION T* at(int64 offset) const {
    return reinterpret_cast<T*>(start + offset);
  }
};

/// A threadgroup takes a problem, whose `numbers` are its SolverWork. Its team's are of type Real.
template <typename Routine, int Size, typename Real, typename T>
FERRULE_FUNCTION void run_aid(Context context, MatrixMemory<Real, 1, 1>& memory,
                              Problems<T> problems, uint8* scratch, SolverScratch parts) {
  const int64 index = context.group_index().x;
  const SolverWork work = {scratch + index * parts.size_bytes, parts};
  problems.template run<Routine>(MatrixTeam<Real, warp_size, Size, true>{context, memory.slots},
                                 index, work, work.integers());
}

template <typename T>
using Aided = Problem<T, SolverWork, int*>;

template <typename T>
FERRULE_FUNCTION Matrix<T*> copy_in(Aided<T> problem) {
  return {problem.numbers.template at<T>(0), 1, problem.rows};
}

/// NaN that the library lets pass reaches the last pivot.
template <typename Team, typename T>
FERRULE_FUNCTION Fault finish_cholesky(Team team, Aided<T> problem) {
  const int n = problem.rows;
  const Matrix<T*> a = {problem.out, 1, n};
  const bool is_done = problem.numbers.info() == 0 && a(n - 1, n - 1) == a(n - 1, n - 1);
  team.sync();
  return is_done ? Fault::None : factor_semidefinite(team, a, problem.a, n);
}

template <typename Team, typename T>
FERRULE_FUNCTION Fault finish_lu(Team team, Aided<T> problem) {
  const int least = smaller(problem.rows, problem.columns);
  adopt_pivots(team, problem.integers, least, problem.rows);
  write_pivots(team, problem.integers, least, problem.rows,
               problem.out + problem.rows * problem.columns);
  return Fault::None;
}

template <typename Team, typename T>
FERRULE_FUNCTION Fault start_determinant(Team team, Aided<T> problem) {
  equilibrate(team, copy_in(problem), problem.rows, problem.integers);
  return Fault::None;
}

template <typename Team, typename T>
FERRULE_FUNCTION Fault finish_determinant(Team team, Aided<T> problem) {
  const int n = problem.rows;
  adopt_pivots(team, problem.integers + 2 * n, n, n);
  write_determinant(team, copy_in(problem), n, problem.integers, problem.out);
  return Fault::None;
}

/// The libraries square elements, so a matrix far from 1 is divided by a power of two first.
template <typename Team, typename T>
FERRULE_FUNCTION Fault start_values(Team team, Aided<T> problem, bool is_in_result) {
  using Real = typename Team::Number;
  const SolverWork work = problem.numbers;
  Real* const parts =
      is_in_result ? reinterpret_cast<Real*>(problem.out + problem.rows) : work.at<Real>(0);
  const int64 count = int64(problem.rows) * problem.columns * (sizeof(T) / sizeof(Real));
  Real largest = 0;
#pragma unroll 8
  for (int64 i = team.rank(); i < count; i += Team::size)
    largest = larger(largest, math::fabs(parts[i]));
  largest = team.largest(largest);
  const Real unit = largest < Real(0x1p-8F) || largest > Real(0x1p16F) ? unit_for(largest) : 1;
  *work.at<Real>(work.parts.unit) = unit;
  for (int64 i = team.rank(); i < count && unit != 1; i += Team::size) parts[i] /= unit;
  return Fault::None;
}

/// Real eigenvalues or singular values go to the result in its dtype.
template <typename Team, typename T>
FERRULE_FUNCTION Fault finish_values(Team team, Aided<T> problem) {
  using Real = typename Team::Number;
  const SolverWork work = problem.numbers;
  for (int i = team.rank(); i < smaller(problem.rows, problem.columns); i += Team::size)
    problem.out[i] = T{work.at<Real>(work.parts.values)[i] * *work.at<Real>(work.parts.unit)};
  return work.info() == 0 ? Fault::None : Fault::NoConvergence;
}

/// T is that of the result, Complex64. The library has written those of a complex matrix itself.
template <bool IsReal, typename Team, typename T>
FERRULE_FUNCTION Fault finish_eig(Team team, Aided<T> problem, bool has_vectors) {
  using Real = typename Team::Number;
  const int n = problem.rows;
  const SolverWork work = problem.numbers;
  if (work.info() != 0) return Fault::NoConvergence;
  const ComplexParts<Real>* values = work.at<ComplexParts<Real>>(work.parts.values);
  const Matrix<Real*> columns = {work.at<Real>(work.parts.vectors), 1, n};
  for (int j = team.across(); j < n && IsReal; j += Team::width) {
    if (team.down() == 0) problem.out[j] = {float(values[j].real), float(values[j].imaginary)};
    for (int i = team.down(); i < n && has_vectors; i += Team::height) {
      const ComplexParts<Real> x = eigenvector_element(columns, values[j].imaginary, i, j);
      problem.out[int64(n) * (j + 1) + i] = {float(x.real), float(x.imaginary)};
    }
  }
  return Fault::None;
}

}  // namespace ferrule::shader
