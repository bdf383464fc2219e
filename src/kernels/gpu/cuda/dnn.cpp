#include "kernels/gpu/cuda/dnn.h"

#include <fmt/format.h>

#include <array>

#include "ferrule/error.h"

namespace ferrule::detail::cuda {

void check_dnn(int status, std::string_view action) {
  if (status == 0) return;
  std::array<char, 512> detail{};
  dnn().last_error(detail.data(), detail.size() - 1);
  const std::string message =
      fmt::format("cuDNN could not {}: {}. {}", action, dnn().status_name(status), detail.data());
  if (status == DnnApi::device_allocation_failed) throw OutOfMemory(message);
  throw BackendError(message);
}

DnnHandle make_dnn_handle(const Device& device) {
  auto* const context = static_cast<Context>(device.native_handle());
  DnnApi::Handle made = nullptr;
  check_dnn(dnn().create(&made), "start");
  return {made,
          [context](DnnApi::Handle old) { release_in(context, [&] { dnn().destroy(old); }); }};
}

}  // namespace ferrule::detail::cuda
