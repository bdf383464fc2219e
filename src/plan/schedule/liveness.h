// Liveness analysis: when each entry of a tape is computed, last used and let go.
#pragma once

#include "plan/fusion/group.h"

namespace ferrule::detail {

/// Fills in the rest of a plan whose steps are in their order.
void analyze_liveness(const Tape& tape, const Values& values, const FusionGroups& fusion,
                      Plan& plan);

}  // namespace ferrule::detail
