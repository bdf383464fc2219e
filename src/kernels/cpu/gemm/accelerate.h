// Large float32 and float64 products by Apple's Accelerate, the only way to its matrix units.
#pragma once

#include "kernels/kernel_set.h"

namespace ferrule::detail::cpu {

/// False, with nothing recorded, where there is no Accelerate or the product does not suit it.
bool encode_accelerated_matmul(Encoder& encoder, const MatmulLaunch& launch, Work work);

}  // namespace ferrule::detail::cpu
