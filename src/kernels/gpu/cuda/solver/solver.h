// The kernels around cuSOLVER's calls.
#pragma once

#include "base/linalg_shape.h"
#include "kernels/gpu/codegen/definition.h"

namespace ferrule::detail {

KernelDefinition define_matrix_copy(Dtype dtype);
KernelDefinition define_diagonal_block(Dtype dtype, bool is_row_major);
/// The determinant, `eigh` and the SVD have a kernel that starts. All but QR have one that
/// finishes.
enum class SolverAid : std::uint8_t { Start, Finish };
KernelDefinition define_solver_aid(SolverAid aid, LinalgRoutine routine, Dtype dtype);

}  // namespace ferrule::detail
