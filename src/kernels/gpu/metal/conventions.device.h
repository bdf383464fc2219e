// What a user's Metal kernel gets on Metal itself: MLX's helpers, and what the other devices' types
// can do already.
#pragma once

#include <metal_stdlib>

#pragma clang diagnostic ignored "-Wc++17-extensions"

using namespace metal;

#include "ferrule/gpu/msl_place.h"
//
#include "ferrule/gpu/helpers.h"

inline ferrule_Thread ferrule_thread_at(ferrule_Geometry geometry, uint group, uint index) {
  return {place_of(geometry, nth_group(geometry, group), index)};
}

/// In a threadgroup that the grid's edge cuts.
inline bool ferrule_is_spare(ferrule_Thread own) {
  return own.place.index >= volume(own.place.group.size);
}

FERRULE_COMPLEX_ASSIGNMENTS(device)
FERRULE_COMPLEX_ASSIGNMENTS(threadgroup)

// Metal's functions do not take bfloat. These are templates, so that any which does is preferred.

template <typename T>
struct ferrule_OfBfloat {};
template <>
struct ferrule_OfBfloat<bfloat> {
  typedef float Wide;
};

#define FERRULE_WIDENED(name, parameters, arguments)                          \
  template <typename T, typename Wide = typename ::ferrule_OfBfloat<T>::Wide> \
  inline T name parameters {                                                  \
    return T(name arguments);                                                 \
  }
#define FERRULE_OF_ONE(name) FERRULE_WIDENED(name, (T x), (Wide(x)))
#define FERRULE_OF_TWO(name) FERRULE_WIDENED(name, (T x, T y), (Wide(x), Wide(y)))
#define FERRULE_OF_THREE(name) FERRULE_WIDENED(name, (T x, T y, T z), (Wide(x), Wide(y), Wide(z)))
#define FERRULE_OF_LANE(name) FERRULE_WIDENED(name, (T x, ushort lane), (Wide(x), lane))

// clang-format off
#define FERRULE_BFLOAT_MATHS \
  FERRULE_OF_ONE(abs) FERRULE_OF_ONE(fabs) FERRULE_OF_ONE(sqrt) FERRULE_OF_ONE(rsqrt) \
  FERRULE_OF_ONE(exp) FERRULE_OF_ONE(exp2) FERRULE_OF_ONE(exp10) \
  FERRULE_OF_ONE(log) FERRULE_OF_ONE(log2) FERRULE_OF_ONE(log10) \
  FERRULE_OF_ONE(sin) FERRULE_OF_ONE(cos) FERRULE_OF_ONE(tan) \
  FERRULE_OF_ONE(sinpi) FERRULE_OF_ONE(cospi) FERRULE_OF_ONE(tanpi) \
  FERRULE_OF_ONE(asin) FERRULE_OF_ONE(acos) FERRULE_OF_ONE(atan) \
  FERRULE_OF_ONE(sinh) FERRULE_OF_ONE(cosh) FERRULE_OF_ONE(tanh) \
  FERRULE_OF_ONE(asinh) FERRULE_OF_ONE(acosh) FERRULE_OF_ONE(atanh) \
  FERRULE_OF_ONE(floor) FERRULE_OF_ONE(ceil) FERRULE_OF_ONE(trunc) \
  FERRULE_OF_ONE(round) FERRULE_OF_ONE(rint) FERRULE_OF_ONE(fract) \
  FERRULE_OF_TWO(max) FERRULE_OF_TWO(min) FERRULE_OF_TWO(fmax) FERRULE_OF_TWO(fmin) \
  FERRULE_OF_TWO(pow) FERRULE_OF_TWO(powr) FERRULE_OF_TWO(fmod) FERRULE_OF_TWO(atan2) \
  FERRULE_OF_THREE(fma) FERRULE_OF_THREE(clamp)

namespace metal {
FERRULE_BFLOAT_MATHS
namespace fast { FERRULE_BFLOAT_MATHS }
namespace precise { FERRULE_BFLOAT_MATHS }

FERRULE_OF_ONE(simd_sum) FERRULE_OF_ONE(simd_product)
FERRULE_OF_ONE(simd_max) FERRULE_OF_ONE(simd_min) FERRULE_OF_ONE(simd_broadcast_first)
FERRULE_OF_ONE(simd_prefix_inclusive_sum) FERRULE_OF_ONE(simd_prefix_exclusive_sum)
FERRULE_OF_LANE(simd_broadcast) FERRULE_OF_LANE(simd_shuffle) FERRULE_OF_LANE(simd_shuffle_xor)
FERRULE_OF_LANE(simd_shuffle_up) FERRULE_OF_LANE(simd_shuffle_down)
}  // namespace metal
// clang-format on
