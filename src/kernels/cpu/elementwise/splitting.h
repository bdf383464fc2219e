// How the tiles of a launch are dealt out to tasks.
#pragma once

#include "kernels/cpu/elementwise/tiling.h"

namespace ferrule::detail::cpu {

/// Sets the split, and all that goes with it.
void split_into_tasks(Tiling& tiling, const CompiledProgram& program, const FusedLaunch& launch);
/// For a program of one pass.
void split_into_parts(Tiling& tiling, const CompiledProgram& program, std::int64_t parts);

/// How many elements of memory an operand spans at one position of the first axis.
std::int64_t row_width(std::span<const std::int64_t> shape, const std::int64_t* strides);

}  // namespace ferrule::detail::cpu
