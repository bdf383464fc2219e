// Making an op or a traced graph again, on other inputs.
#pragma once

#include <span>

#include "graph/traced_graph.h"

namespace ferrule::detail {

/// The op on inputs of the dtypes and shapes that it had, in any layout.
Array apply_one(const Op& op, std::span<const Array> inputs);
/// The same for an op with several results.
Arrays apply_several(const Op& op, std::span<const Array> inputs);

/// `inputs` includes the random keys. With `resizes`, an element-wise graph follows their sizes.
Arrays run(const TracedGraph& graph, const Arrays& inputs, const Arrays& captured,
           bool resizes = false);

}  // namespace ferrule::detail
