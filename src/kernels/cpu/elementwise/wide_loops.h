// The Map loops of 64-bit elements: float64, 64-bit integers and complex64.
#pragma once

#include "kernels/cpu/elementwise/loops.h"

namespace ferrule::detail::cpu {

/// As `vector_map_loop`.
extern Dispatched<MapLoop(MapOp op, Dtype operand, Dtype result)> wide_map_loop;

}  // namespace ferrule::detail::cpu
