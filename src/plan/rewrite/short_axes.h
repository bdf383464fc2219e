// The rule that unrolls the short axis of a computation over pairs.
#pragma once

#include <optional>

#include "plan/rewrite/pattern.h"

namespace ferrule::detail {

/// For a Reduce of Maps whose operands are small and broadcast against each other, as the points of
/// `a[:, None] - b` are. It makes the Maps again for each index of a short axis, such as that of
/// the coordinates. A distance is then a Map, which fuses with the reductions that follow it.
std::optional<Array> unroll_short_axis(const Match& match);

}  // namespace ferrule::detail
