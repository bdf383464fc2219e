// Which CUDA devices can run the kernels that are built on tensor_cores.device.h.
#pragma once

#include "ferrule/dtype.h"

namespace ferrule::detail {

/// sm_75 multiplies only float16, which cannot hold every bfloat16.
constexpr bool has_mma(int generation, Dtype dtype) {
  return generation >= (dtype == Dtype::Float16 ? 75 : 80);
}

}  // namespace ferrule::detail
