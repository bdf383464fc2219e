// What happens when the process forks.
#pragma once

#include "runtime/device_state.h"

namespace ferrule::detail {

/// Arranges that a child finds the device's queue and allocator unlocked, and expects none of their
/// threads. For a device that lives as long as the process.
void keep_usable_after_fork(DeviceState& device);

}  // namespace ferrule::detail
