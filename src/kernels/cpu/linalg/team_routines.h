// The routines of Note [Matrix teams], as the host compiles them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/linalg/linalg_parameters.device.h"

#define FERRULE_FUNCTION [[gnu::always_inline]] inline
#define FERRULE_DEVICE
#define FERRULE_ON_HOST
#define FERRULE_UNROLL_BY_8

namespace ferrule::shader {

using std::bit_cast;
template <typename T>
using Word = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;
template <typename T>
T smaller(T a, T b) {
  return std::min(a, b);
}
namespace math {
using std::copysign, std::fabs, std::log, std::sqrt;
}

}  // namespace ferrule::shader

// Each needs those before it.
#include "kernels/linalg/matrices.device.h"

#include "kernels/linalg/elimination.device.h"

#include "kernels/linalg/determinants.device.h"
#include "kernels/linalg/orthogonal.device.h"
