// The sum of the cotangents of a stencil's slices.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "graph/nodes.h"

namespace ferrule::detail {

/// Each term lies in its window of an array of that shape. If they are a few large windows that are
/// shifted a little against one another, this is the sum of the padded terms, which one kernel can
/// read where they lie. See Note [Piecewise loads].
std::optional<Array> sum_of_stencil(std::span<const std::pair<Array, Window>> terms,
                                    const Shape& shape);

}  // namespace ferrule::detail
