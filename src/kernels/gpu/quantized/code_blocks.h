// What the host must know of cuda/gemm/code_blocks.device.h.
#pragma once

#include <fmt/format.h>

#include <string>

#include "base/quantized_matmul_shape.h"
#include "kernels/gpu/codegen/definition.h"

namespace ferrule::detail {

inline std::string code_format(Dtype dtype, QuantizedFormat format) {
  return fmt::format("CodeFormat<{}, {}, {}, {}>", kernel_type(dtype), format.has_biases(),
                     format.bits, format.group_size);
}

inline std::size_t code_block_bytes(QuantizedFormat format, std::size_t lines, std::size_t length) {
  return lines * (length * format.bits / 8 + 16 + 4 * length / format.group_size);
}

}  // namespace ferrule::detail
