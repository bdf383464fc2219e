// The element-wise primitives: the public functions that are one Map, and the derivative of each
// op.
#pragma once

#include <optional>
#include <span>

#include "base/map_ops.h"
#include "ferrule/array.h"

namespace ferrule::detail {

/// `t` times the derivative of `y = op(x...)` by operand `index`, on the default device. For real
/// numbers the Jacobian is diagonal, so this serves both modes. None where it is 0 or has no
/// meaning, and for the ops that change the dtype. 16-bit floats are rounded once.
std::optional<Array> times_slope(MapOp op, std::size_t index, std::span<const Array> x,
                                 const Array& y, const Array& t);

}  // namespace ferrule::detail
