// The host's memory, page-locked for a GPU's transfers.
#pragma once

#include <memory>

#include "runtime/driver.h"

namespace ferrule::detail {

/// It is indivisible, as a transfer cannot cross from one locked range into the next. The handle of
/// a `NativeBuffer` is where the GPU finds its start.
std::unique_ptr<PageSource> locked_pages(PageSource& host, std::shared_ptr<Driver> gpu);

}  // namespace ferrule::detail
