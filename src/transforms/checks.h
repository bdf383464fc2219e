// Checking an op that comes from outside, as the makers of nodes trust their arguments.
#pragma once

#include "graph/traced_graph.h"

namespace ferrule::detail {

/// Whether the op is one that could have been made from such inputs. A Composite must also give its
/// shape when it is applied. It may throw InvalidArgument instead of giving false.
bool is_sound(const Op& op, std::span<const Array> inputs);

}  // namespace ferrule::detail
