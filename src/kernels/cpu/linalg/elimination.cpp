// Cholesky, LU and QR by LAPACK, and the solutions and determinants that come from them.
#include "base/thread_pool.h"
#include "kernels/cpu/linalg/cholesky.h"
#include "kernels/cpu/linalg/lapack.h"
#include "kernels/cpu/linalg/problems.h"
#include "kernels/linalg/workspace.h"

namespace ferrule::detail::cpu {
namespace {

using lapack::call;
using lapack::call_blas;
using lapack::Routine;
using shader::Fault;
using shader::Matrix;
using shader::Triangle;

/// One thread, for which the long steps of a team's routine are the overloads below.
template <typename T>
struct LapackTeam : shader::SoloTeam<T> {};

template <typename T>
void load_matrix(LapackTeam<T> /*team*/, Matrix<T*> to, HostProblem::Input<T> from, int rows,
                 int columns) {
  copy_to_columns(to, from, rows, columns);
}

template <typename T>
void update_column(LapackTeam<T> /*team*/, Matrix<T*> a, int n, int j) {
  std::fill_n(&a(0, j), j, T{0});
  call_blas<T>(Routine::Gemv, 'N', n - j, j, T{-1}, &a(j, 0), a.column, &a(j, 0), a.column, T{1},
               &a(j, j), 1);
}

template <typename T>
void factor_lu(LapackTeam<T> team, Matrix<T*> a, int rows, int columns, int* pivots) {
  call<T>(Routine::Getrf, rows, columns, a.data, a.column, pivots);
  shader::adopt_pivots(team, pivots, std::min(rows, columns), rows);
}

/// BLAS sees a row-major matrix as its transpose.
template <typename T, typename Square>
void substitute(LapackTeam<T> /*team*/, Square a, Triangle triangle, Matrix<T*> x, int n,
                int sides) {
  const bool is_turned = a.row != 1;
  const auto leading = std::max(n, static_cast<int>(is_turned ? a.row : a.column));
  const char part = (triangle >= Triangle::Upper) != is_turned ? 'U' : 'L';
  const char diagonal =
      triangle == Triangle::UnitLower || triangle == Triangle::UnitUpper ? 'U' : 'N';
  if (sides == 1) {
    return call_blas<T>(Routine::Trsv, part, is_turned ? 'T' : 'N', diagonal, n, a.data, leading,
                        x.data, x.row);
  }
  const bool is_right = x.row != 1;
  call_blas<T>(Routine::Trsm, is_right ? 'R' : 'L', part, is_turned != is_right ? 'T' : 'N',
               diagonal, is_right ? sides : n, is_right ? n : sides, T{1}, a.data, leading, x.data,
               is_right ? x.row : x.column);
}

template <typename T>
Fault cholesky(const HostProblem& problem) {
  const int n = problem.rows;
  const Matrix<T*> a{problem.result<T>(), 1, n};
  if (n <= largest_in_panels) {
    return factor_in_panels(problem)
               ? Fault::None
               : factor_semidefinite(LapackTeam<T>(), a, problem.matrix<T>(), n);
  }
  copy_to_columns(a, problem.matrix<T>(), n, n);
  // Some libraries let NaN pass, which then reaches the last pivot.
  if (call<T>(Routine::Potrf, 'L', n, a.data, n) != 0 || std::isnan(a(n - 1, n - 1)))
    return factor_semidefinite(LapackTeam<T>(), a, problem.matrix<T>(), n);
  for (int j = 1; j < n; ++j) std::fill_n(&a(0, j), j, T{0});
  return Fault::None;
}

template <typename T>
Fault solve_triangular(const HostProblem& problem) {
  const int n = problem.rows;
  const Matrix<T*> x{problem.result<T>(), problem.side_count, 1};
  copy_to_columns(x.transposed(), problem.sides<T>().transposed(), problem.side_count, n);
  const Triangle triangle =
      problem.shape.routine == LinalgRoutine::SolveUpper ? Triangle::Upper : Triangle::Lower;
  const std::int64_t grain =
      shares_sides(problem.shape) ? problem.side_count / pool_size() : problem.side_count;
  parallel_ranges(problem.side_count, grain, [&](std::int64_t begin, std::int64_t end) {
    substitute(LapackTeam<T>(), problem.matrix<T>(), triangle, x.from(0, static_cast<int>(begin)),
               n, static_cast<int>(end - begin));
  });
  return check_diagonal(LapackTeam<T>(), problem.matrix<T>(), n);
}

template <typename T>
Fault solve(const HostProblem& problem) {
  const int n = problem.rows;
  T* const lu = problem.scratch<T>(0);
  int* const pivots = problem.scratch<int>(1);
  copy_to_columns<T>({lu, 1, n}, problem.matrix<T>(), n, n);
  copy_to_columns<T>({problem.result<T>(), 1, n}, problem.sides<T>(), n, problem.side_count);
  if (call<T>(Routine::Getrf, n, n, lu, n, pivots) != 0) return Fault::Singular;
  for (int i = 0; i < n; ++i) pivots[i] = std::clamp(pivots[i], i + 1, n);  // See `adopt_pivots`.
  call<T>(Routine::Getrs, 'N', n, problem.side_count, lu, n, pivots, problem.result<T>(), n);
  return Fault::None;
}

template <typename T>
Fault lu(const HostProblem& problem) {
  const int rows = problem.rows;
  const Matrix<T*> a{problem.result<T>(), 1, rows};
  int* const pivots = problem.scratch<int>(1);
  copy_to_columns(a, problem.matrix<T>(), rows, problem.columns);
  factor_lu(LapackTeam<T>(), a, rows, problem.columns, pivots);
  write_pivots(LapackTeam<T>(), pivots, std::min(rows, problem.columns), rows,
               a.from(0, problem.columns).data);
  return Fault::None;
}

/// The matrix is factorized in the place of whichever factor has its size.
template <typename T>
Fault qr(const HostProblem& problem) {
  const int rows = problem.rows;
  const int columns = problem.columns;
  const int least = std::min(rows, columns);
  const Matrix<T*> q{problem.result<T>(), 1, rows};
  const Matrix<T*> r{q.from(0, least).data, 1, least};
  const Matrix<T*> a = rows >= columns ? q : r;
  T* const work = problem.scratch<T>(0);
  T* const scales = problem.scratch<T>(1);
  const auto room = static_cast<int>(std::min<std::int64_t>(block_columns * columns, INT32_MAX));
  copy_to_columns(a, problem.matrix<T>(), rows, columns);
  call<T>(Routine::Geqrf, rows, columns, a.data, rows, scales, work, room);
  copy_to_columns<T>(rows >= columns ? r : q, {a.data, 1, rows}, least, least);
  for (int j = 0; j < least; ++j) std::fill(&r(j, j) + 1, &r(0, j) + least, T{0});
  call<T>(Routine::Orgqr, rows, least, least, q.data, rows, scales, work, room);
  return Fault::None;
}

template <typename T>
Method method_for(const LinalgShape& shape) {
  using enum LinalgRoutine;
  constexpr std::int64_t item = sizeof(T);
  const auto [numbers, integers] = team_workspace(shape);
  const ScratchSizes of_team{numbers * item, integers * 4};
  switch (shape.routine) {
    case Cholesky:
      return {cholesky<T>,
              {shape.rows <= largest_in_panels ? panel_scratch_bytes(shape.rows, item) : 0}};
    case SolveLower:
    case SolveUpper: return {solve_triangular<T>, {}};
    case Solve: return {solve<T>, {shape.rows * shape.rows * item, shape.rows * 4}};
    case Lu: return {lu<T>, {0, shape.least() * 4}};
    case Qr: return {qr<T>, {block_columns * shape.columns * item, shape.least() * item}};
    case Determinant:
      return {
          [](const HostProblem& p) { return run_determinant(LapackTeam<T>(), p.for_team<T>()); },
          of_team};
    default:
      return {[](const HostProblem& p) { return run_cofactors(LapackTeam<T>(), p.for_team<T>()); },
              of_team};
  }
}

}  // namespace

bool shares_sides(const LinalgShape& shape) {
  return shape.is_triangular_solve() && shape.count == 1 && shape.sides >= 32 * pool_size() &&
         shape.rows * shape.rows * shape.sides >= 1 << 20;
}

Method elimination_method(const LinalgShape& shape) {
  lapack::variants_of({});
  return shape.dtype == Dtype::Float64 ? method_for<double>(shape) : method_for<float>(shape);
}

}  // namespace ferrule::detail::cpu
