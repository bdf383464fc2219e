// Writes the code of a fused program: see Note [Generated programs].
#pragma once

#include <string>
#include <string_view>

#include "kernels/gpu/elementwise/fused_variant.h"

namespace ferrule::detail {

/// The declaration of the struct `Program`.
std::string program_struct(const ProgramTraits& traits, const FusedVariant& variant);

/// What kernels call the op.
std::string_view op_struct(ReduceOp op);
/// The kernels' Access for that operand.
std::string_view access_name(const FusedVariant& variant, int slot);

}  // namespace ferrule::detail
