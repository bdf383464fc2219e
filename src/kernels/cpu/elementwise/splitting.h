// How the tiles of a launch are dealt out to tasks.
#pragma once

#include "kernels/cpu/elementwise/tiling.h"

namespace ferrule::detail::cpu {

/// Sets the split, and all that goes with it.
void split_into_tasks(Tiling& tiling, const CompiledProgram& program, const FusedLaunch& launch);
/// For a program of one pass.
void split_into_parts(Tiling& tiling, const CompiledProgram& program, std::int64_t parts);

}  // namespace ferrule::detail::cpu
