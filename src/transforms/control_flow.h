// How transforms go through the nodes that hold subgraphs.
#pragma once

#include "ops/control/bodies.h"
#include "transforms/derivatives.h"

namespace ferrule::detail {

/// One flag for each input, output or value.
using Flags = std::vector<bool>;

/// Adds each state that, in some turn, comes to depend on a flagged input. With `by_floats`, only
/// by the ways that a tangent takes.
Flags spread_over_state(const Subgraph& loop, Flags inputs, bool by_floats);

/// At least one input has a tangent.
Tangents jvp_subgraph(const Subgraph& subgraph, const Arrays& inputs, const Tangents& tangents);
/// `results` are those of the node itself, and null where nothing uses them.
Tangents vjp_subgraph(const Subgraph& subgraph, const Arrays& inputs, const Flags& wanted,
                      const Arrays& results, const Tangents& cotangents);
/// The flagged inputs have a batch along their first axis, and so have all results.
Arrays batch_subgraph(const Subgraph& subgraph, const Arrays& inputs, const Flags& has_batch,
                      std::int64_t size);

}  // namespace ferrule::detail
