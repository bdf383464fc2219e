// Making one node of written-out attention, so that its gradient is one too.
#pragma once

#include "graph/traced_graph.h"

namespace ferrule::detail {

/// As `record` of what depends on the inputs, for a graph that may be swept backwards.
Traced record_with_fused_attention(const Trace& trace, const Arrays& inputs, const Arrays& outputs);

}  // namespace ferrule::detail
