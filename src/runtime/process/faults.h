// The runtime's side of fault injection.
#pragma once

#include "ferrule/faults.h"

namespace ferrule::detail {

/// Counts one event at `site`, and says whether it must fail.
bool should_fail(faults::Site site) noexcept;

}  // namespace ferrule::detail
