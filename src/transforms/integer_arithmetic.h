// Derivatives through arithmetic on integers.
#pragma once

#include "graph/traced_graph.h"

namespace ferrule::detail {

/// Makes float32 of each integer value by which a derivative passes from an integer input to an
/// output, so that the sweeps treat it as any other. Indices, comparisons, bitwise ops and custom
/// rules get the integers still, as constants.
void treat_integers_as_floats(Traced& traced);

}  // namespace ferrule::detail
