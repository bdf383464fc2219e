// Making one node of written-out attention, so that its gradient is one too.
#pragma once

#include "graph/traced_graph.h"

namespace ferrule::detail {

/// Whether any node now stands for another. The graph must then be recorded again.
bool fuse_attention(const Trace& trace, const Traced& traced);

}  // namespace ferrule::detail
