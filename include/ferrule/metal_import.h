// Another library's Metal buffers.
#pragma once

#include <cstddef>
#include <functional>

#include "ferrule/buffer.h"

namespace ferrule::metal {

/// Bytes of an MTLBuffer, whose owner's work on them must have ended. A shared buffer is used in
/// place, and any other is copied: `native_handle()` tells which. `on_release` is called once it is
/// no longer needed. Throws InvalidArgument, or BackendError without the device.
Buffer import_buffer(void* native, std::size_t offset, std::size_t size_bytes,
                     std::function<void()> on_release = {});

}  // namespace ferrule::metal
