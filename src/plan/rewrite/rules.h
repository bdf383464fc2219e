// Cheaper ways to the same values, which an eval takes before it lists a node.
#pragma once

#include <cstdint>
#include <span>

#include "graph/node.h"

namespace ferrule::detail {

/// It may make `node` stand for another. Call it under the graph's lock, for an unevaluated node
/// that none of the `running` claims has.
void take_shortcut(Node& node, std::span<const std::uint64_t> running);

}  // namespace ferrule::detail
