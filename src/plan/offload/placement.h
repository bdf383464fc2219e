// Bringing evaluated data from the host or from a file onto its device.
#pragma once

#include <span>

#include "ferrule/array.h"

namespace ferrule::detail {

/// With spilling on, what has no room there waits until it is used.
void place_on_devices(std::span<const Array> arrays);

}  // namespace ferrule::detail
