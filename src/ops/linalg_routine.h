// The node of a routine of linear algebra.
#pragma once

#include <span>

#include "base/linalg_shape.h"
#include "graph/composite.h"

namespace ferrule::detail {

/// Of its inputs.
LinalgShape linalg_shape(std::span<const Array> inputs, LinalgRoutine routine);
/// Whether the routine takes such inputs.
bool suits_routine(std::span<const Array> inputs, LinalgRoutine routine);

}  // namespace ferrule::detail
