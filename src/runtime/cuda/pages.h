// Device memory, as the allocator's source of pages.
#pragma once

#include <memory>

#include "runtime/cuda/driver_api.h"
#include "runtime/driver.h"

namespace ferrule::detail::cuda {

/// Address ranges and pages to put behind them, or plain allocations on a GPU that has no virtual
/// memory management.
std::unique_ptr<PageSource> make_device_pages(CUcontext context, int device);

}  // namespace ferrule::detail::cuda
