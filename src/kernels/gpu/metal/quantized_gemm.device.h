// What `TiledGemm` needs on Metal for weights that are quantized, or picked from a stack, or both.
#pragma once

#include "ferrule/gpu/groups.h"
#include "ferrule/gpu/quantized_gemv.h"
#include "ferrule/gpu/tiled_gemm.h"

namespace ferrule::shader {

/// See Note [Sources]. Its lines hold whole units, and its origin and lead count weights.
template <typename T, bool Affine, int Bits, int GroupSize, bool Aligned>
struct QuantizedSource {
  using Element = T;
  using Held = QuantizedUnit<T, Affine, Bits, GroupSize, Aligned>;
  enum : int { lanes = Held::size };

  struct {
    device const uint32* codes;
    device const uint8* scales;
    device const uint8* biases;
    int64 lead;
  } stack;

  FERRULE_FUNCTION Held fetch(int64 origin, int64 line, int64 position, int count) const {
    Held unit = {};
    if (count > 0)
      unit.load(stack.codes, stack.scales, stack.biases, origin + line * stack.lead + position,
                lanes);
    return unit;
  }

  FERRULE_FUNCTION Vector<T, lanes> finish(Context, Held unit, int) const {
    Vector<float, lanes> weights;
#pragma unroll
    for (int i = 0; i < lanes; ++i) weights.lanes[i] = unit.weight(i);
    return narrow<T>(weights);
  }
};

}  // namespace ferrule::shader
