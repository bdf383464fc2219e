// Lowering a loop's body to the program of a loop kernel.
#pragma once

#include <optional>
#include <span>

#include "kernels/launches/loop.h"
#include "plan/loops/frame.h"
#include "plan/loops/rows.h"

namespace ferrule::detail {

/// For teams that take one index along each of these axes. None if it has an op that such a kernel
/// lacks.
std::optional<LoopProgram> lower_loop(const Loop& loop, const Frame& frame,
                                      std::span<const RowAxis* const> axes);

}  // namespace ferrule::detail
