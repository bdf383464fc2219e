// What the generated code of a loop kernel calls. See Note [Loop kernels].
#pragma once

#include "ferrule/gpu/maps.h"

namespace ferrule::shader {

template <int Count>
struct LoopNumbers {
  int64 of[Count];
};

template <int Bytes>
struct alignas(16) LoopMemory {
  uint8 bytes[Bytes];
};

/// One Map, with the same bits as in a fused kernel.
template <typename Op, typename Result, typename... Operands>
FERRULE_FUNCTION Result map_one(Operands... operands) {
  return narrow<Result>(Op::apply(widen(operands)...));
}

/// Gives each of `Lanes` neighbours the `Op` of all their values. The whole warp calls it together.
template <typename Op, int Lanes, typename T>
FERRULE_FUNCTION T combine_neighbours(Context context, T value) {
#pragma unroll
  for (int mask = 1; mask < Lanes; mask *= 2)
    value = Op::apply(value, context.shuffle_xor(value, mask));
  return value;
}

/// Whether a later element takes the place of the extreme so far. The first NaN stays.
template <bool Smallest, typename T>
FERRULE_FUNCTION bool is_more_extreme(T later, T best) {
  return best == best && (later != later || (Smallest ? later < best : later > best));
}

/// The place along an axis that an index names, or the nearest. `outside` gets an index that names
/// none, which is never 0.
FERRULE_FUNCTION int place_along(int64 given, int size, FERRULE_THREAD int64& outside) {
  const int64 index = given < 0 ? given + size : given;
  if (index >= 0 && index < size) return int(index);
  outside = given;
  return index < 0 ? 0 : size - 1;
}

}  // namespace ferrule::shader
