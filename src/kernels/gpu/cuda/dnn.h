// What every use of cuDNN needs.
#pragma once

#include <memory>
#include <string_view>

#include "ferrule/device.h"
#include "runtime/cuda/dnn_api.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

inline const DnnApi& dnn() { return Loaded<DnnApi>::get(); }

/// Throws OutOfMemory or BackendError.
void check_dnn(int status, std::string_view action);

using DnnHandle = std::shared_ptr<std::remove_pointer_t<cudnnHandle_t>>;
/// The device's context must be current.
DnnHandle make_dnn_handle(const Device& device);

}  // namespace ferrule::detail::cuda
