// Checking the formats of quantized arrays.
#pragma once

#include <string_view>

#include "base/quantized_matmul_shape.h"
#include "ferrule/ops/quantized.h"

namespace ferrule::detail {

inline constexpr double largest_e4m3 = 448;
inline constexpr double largest_e2m1 = 6;

QuantizedFormat checked_format(std::string_view op, const Quantization& quantization);
void check_parts(std::string_view op, const QuantizedArray& w, QuantizedFormat format);

}  // namespace ferrule::detail
