// What the GEMMs need for weights that are quantized, or picked from a stack by indices, or both.
#pragma once

#include "ferrule/gpu/code_blocks.h"
#include "ferrule/gpu/groups.h"
#include "ferrule/gpu/wgmma_gemm.h"

namespace ferrule::shader {

/// See Note [Sources]. Its lines hold whole units, and its origin and lead count weights.
template <typename T, bool Affine, int Bits, int GroupSize, bool Aligned>
struct QuantizedSource : CodeSource {
  using Element = T;
  using Held = QuantizedUnit<T, Affine, Bits, GroupSize, Aligned>;
  enum : int { lanes = Held::size };

  FERRULE_FUNCTION Held fetch(int64 origin, int64 line, int64 position, int count) const {
    Held unit = {};
    if (count > 0) unit.load(codes, scales, biases, origin + line * lead + position, lanes);
    return unit;
  }

  FERRULE_FUNCTION Vector<T, lanes> finish(Context, Held unit, int) const {
    Vector<T, lanes> weights;
#pragma unroll
    for (int i = 0; i < lanes; ++i) {
      if constexpr (!is_half<T>) {
        weights.lanes[i] = unit.weight(i);
      } else if (i % 2 == 0) {
        using Format = CodeFormat<T, Affine, Bits, GroupSize>;
        using Scale = typename Format::Scale;
        weights.pairs[i / 2] =
            Format::neighbours(unit.words, i / 8, i % 8 / 2,
                               Format::factors_of(bit_cast<Scale>(unit.scales[i / Held::span]),
                                                  bit_cast<Scale>(unit.bias)));
      }
    }
    return weights;
  }
};

}  // namespace ferrule::shader
