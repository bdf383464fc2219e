#include "kernels/gpu/cuda/dnn.h"

#include <fmt/format.h>

#include <array>

#include "ferrule/error.h"

namespace ferrule::detail::cuda {

void check_dnn(int status, std::string_view action) {
  if (status == 0) return;
  std::array<char, 512> detail{};
  dnn().cudnnGetLastErrorString(detail.data(), detail.size() - 1);
  const std::string message = fmt::format("cuDNN could not {}: {}. {}", action,
                                          dnn().cudnnGetErrorString(status), detail.data());
  if (status == DnnApi::device_allocation_failed) throw OutOfMemory(message);
  throw BackendError(message);
}

DnnHandle make_dnn_handle(const Device& device) {
  auto* const context = static_cast<CUcontext>(device.native_handle());
  cudnnHandle_t made = nullptr;
  check_dnn(dnn().cudnnCreate(&made), "start");
  return {made,
          [context](cudnnHandle_t old) { release_in(context, [&] { dnn().cudnnDestroy(old); }); }};
}

}  // namespace ferrule::detail::cuda
