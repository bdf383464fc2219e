// What the driver says about a GPU.
#pragma once

#include "ferrule/device.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/driver.h"

namespace ferrule::detail::cuda {

inline constexpr CUdevice_attribute integrated_attribute{18};

bool is_integrated(int device);

/// With the device's context current.
DeviceInfo read_device_info(int device);

/// From the clocks and unit counts. The arithmetic is that of dense 16-bit GEMMs.
Ceilings read_ceilings(int device);

}  // namespace ferrule::detail::cuda
