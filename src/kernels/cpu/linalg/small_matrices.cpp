// Small problems, each by a team of one thread.
#include "kernels/cpu/linalg/problems.h"
#include "kernels/linalg/workspace.h"

namespace ferrule::detail::cpu {
namespace {

template <typename T>
shader::Fault run(const HostProblem& given) {
  using enum LinalgRoutine;
  using shader::Bases;
  using shader::Triangle;
  const shader::SoloTeam<T> team;
  const auto problem = given.for_team<T>();
  const LinalgRoutine routine = given.shape.routine;
  switch (routine) {
    case Cholesky: return run_cholesky(team, problem);
    case SolveLower: return run_triangular_solve(team, problem, Triangle::Lower);
    case SolveUpper: return run_triangular_solve(team, problem, Triangle::Upper);
    case Solve: return run_solve(team, problem);
    case Lu: return run_lu(team, problem);
    case Determinant: return run_determinant(team, problem);
    case Cofactors: return run_cofactors(team, problem);
    case Qr: return run_qr(team, problem);
    case Eigvalsh:
    case Eigh: return run_eigh(team, problem, routine == Eigh);
    default:
      return run_svd(team, problem,
                     routine == Svd       ? Bases::Square
                     : routine == ThinSvd ? Bases::Thin
                                          : Bases::None);
  }
}

}  // namespace

Method small_matrix_method(const LinalgShape& shape) {
  const auto [numbers, integers] = team_workspace(shape);
  return {shape.dtype == Dtype::Float64 ? run<double> : run<float>,
          {numbers * static_cast<std::int64_t>(size_of(shape.dtype)), integers * 4}};
}

}  // namespace ferrule::detail::cpu
