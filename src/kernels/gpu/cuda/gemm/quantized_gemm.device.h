// Quantized weights as a source for the GEMMs: see Note [Sources].
#pragma once

#include "ferrule/gpu/quantized_gemv.h"
#include "ferrule/gpu/wgmma_gemm.h"

namespace ferrule::shader {

/// Its lines hold whole units, and its origin and lead count weights.
template <typename T, bool Affine, int Bits, int GroupSize, bool Aligned>
struct QuantizedSource {
  using Element = T;
  using Held = QuantizedUnit<T, Affine, Bits, GroupSize, Aligned>;
  enum : int { lanes = Held::size };

  const uint32* codes;
  const uint8* scales;
  const uint8* biases;
  int64 lead;

  FERRULE_FUNCTION Held fetch(int64 origin, int64 line, int64 position, int count) const {
    Held unit = {};
    if (count > 0) unit.load(codes, scales, biases, origin + line * lead + position, lanes);
    return unit;
  }

  FERRULE_FUNCTION Vector<T, lanes> finish(Context, Held unit, int) const {
    Vector<T, lanes> weights;
#pragma unroll
    for (int i = 0; i < lanes / 2; ++i)
      weights.pairs[i] = Pair<T>::make(unit.weight(2 * i), unit.weight(2 * i + 1));
    return weights;
  }
};

}  // namespace ferrule::shader
