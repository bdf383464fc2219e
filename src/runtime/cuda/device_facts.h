// What the driver says about a GPU.
#pragma once

#include <string>

#include "ferrule/device.h"
#include "runtime/driver.h"

namespace ferrule::detail::cuda {

/// Empty if ferrule can use the GPU. Makes no context.
std::string unsupported_reason(int index);

/// With the device's context current.
DeviceInfo read_device_info(int device);

/// From the clocks and unit counts. The arithmetic is that of dense 16-bit GEMMs.
Ceilings read_ceilings(int device);

}  // namespace ferrule::detail::cuda
