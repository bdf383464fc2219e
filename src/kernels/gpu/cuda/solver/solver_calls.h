// The calls of cuSOLVER and cuBLAS for a batch of problems, made ready for one shape.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/linalg_shape.h"
#include "ferrule/device.h"
#include "kernels/linalg/linalg_parameters.device.h"

#include "kernels/gpu/cuda/solver/solver_parameters.device.h"

namespace ferrule::detail::cuda {

/// The libraries' handles on one device.
class Solvers;

/// The scratch memory has `scratch.size_bytes` for each problem, and then the workspace.
///
/// A matrix is taken from the result, where that has a part of its size, and otherwise from the
/// start of its scratch memory. An SVD leaves V in
/// `scratch.vectors`, and so does a real matrix its eigenvectors, as geev has them.
struct SolverCall {
  /// Each takes the result and the scratch memory. QR has two: geqrf and orgqr. That of a
  /// triangular solve is one of its updates, and also takes the matrices and a `SolveUpdate`.
  std::vector<Pipeline> steps;
  shader::SolverScratch scratch;
  std::size_t workspace_bytes;
};

/// Takes the part of some known rows of the solutions from some other rows.
struct SolveUpdate {
  shader::MatrixStrides a;
  int first_known;
  int known;
  int first_row;
  int rows;
};

/// None if a library is missing or has no way to do it. It makes the handles if they are null.
std::optional<SolverCall> prepare_solver(const Device& device, std::shared_ptr<Solvers>& solvers,
                                         const LinalgShape& shape);

}  // namespace ferrule::detail::cuda
