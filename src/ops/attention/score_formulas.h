// Keeping masks and biases small, where they are still formulas.
#pragma once

#include "ferrule/function.h"
#include "ops/attention/graph_reader.h"

namespace ferrule::detail {

/// Gives an attention's inputs smaller score arrays with the same effect, and says whether it did.
///
/// One that depends only on how far a key is from its query, as causal masks, windows and ALiBi do,
/// becomes a view of a vector with an element for each diagonal. One that joins small arrays, as a
/// causal mask and padding are, becomes a step for each.
bool shrink_score_arrays(const GraphReader& reader, Arrays& inputs,
                         AttentionParameters& parameters);

}  // namespace ferrule::detail
