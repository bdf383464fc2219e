// The kernels' headers, as the build embeds them. `inline_gpu_headers` is how they are used.
#pragma once

#include <span>
#include <string_view>

#include "base/map_ops.h"

namespace ferrule::detail {

struct EmbeddedHeader {
  std::string_view name;  ///< Under "ferrule/gpu/", as kernels include it.
  std::string_view path;  ///< Under src/kernels/gpu.
  std::string_view text;
};

std::span<const EmbeddedHeader> embedded_gpu_headers();
/// Its struct in ops.device.h, which is named as it is.
std::string_view device_op_name(MapOp op);

}  // namespace ferrule::detail
