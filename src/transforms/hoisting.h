// Doing what needs none of a scan's state before the loop, for all turns at once.
#pragma once

#include "ops/control/bodies.h"

namespace ferrule::detail {

/// Makes sequences of such matmuls among what `outputs` need, and of parts of sequences. Other such
/// work is cheaper where it fuses.
void hoist(LoopBuilder& loop, const Arrays& outputs, std::int64_t length);

}  // namespace ferrule::detail
