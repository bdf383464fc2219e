// The runtime's side of the kernel profile.
#pragma once

#include "ferrule/profile.h"
#include "runtime/driver.h"

namespace ferrule::detail {

void add_to_profile(DeviceId device, const Driver& driver, const Launch& launch, double seconds);

/// Prints the table to standard error if FERRULE_PROFILE asked for that.
void print_profile_if_asked();

}  // namespace ferrule::detail
