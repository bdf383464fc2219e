// What the GEMMs need for weights that are quantized, or picked from a stack by indices, or both.
//
// Note [Groups]
// The rows that meet one matrix of a stack, as an expert's tokens do, are a *group*. `group_rows`
// sorts them into a table of words, which has
//   the number of row tiles, and three spare words;
//   for each of up to `row_tiles` tiles its matrix, its first sorted row, its rows, and a spare
//   word; for each sorted row its row of x; and then for each its row of the product.
// So the host need not know the counts, and neither x nor the product is copied.
#pragma once

#include "ferrule/gpu/quantized_gemv.h"
#include "ferrule/gpu/wgmma_gemm.h"

namespace ferrule::shader {

/// See Note [Sources]. Its lines hold whole units, and its origin and lead count weights.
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
    for (int i = 0; i < lanes / 2; ++i) {
      if constexpr (Affine && Bits == 4) {
        weights.pairs[i] = weigh_byte(unit.words[i / 4], i % 4, unit.scales[0], unit.bias);
      } else {
        weights.pairs[i] = Pair<T>::make(unit.weight(2 * i), unit.weight(2 * i + 1));
      }
    }
    return weights;
  }

 private:
  /// Its two codes become the last bits of a float whose last bit is worth 1.
  static FERRULE_FUNCTION uint32 weigh_byte(uint32 word, int byte, T scale, T bias) {
    constexpr uint32 base = is_same<T, Float16> ? 0x64006400 : 0x43004300;
    const uint32 both =
        merge_bits(__byte_perm(word, word >> 4, 0x400 + 0x101 * byte), 0x000f000f, base);
    uint32 pair = Pair<T>::add(both, base | 0x80008000);
    const uint32 times = scale.bits * 0x10001U;
    const uint32 plus = bias.bits * 0x10001U;
    if constexpr (is_same<T, Float16>) {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(times), "r"(plus));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(times), "r"(plus));
    }
    return pair;
  }
};

/// A source whose lines are the sorted rows of another.
template <typename Source>
struct GatheredSource : Source {
  const uint32* rows;

  FERRULE_FUNCTION typename Source::Held fetch(int64, int64 line, int64 position, int count) const {
    return Source::fetch(0, count > 0 ? rows[line] : 0, position, count);
  }
};

/// As `BatchTiles`. The launch has all the rows as m, and the stack as its batch.
template <int Columns, typename Launch>
struct GroupTiles {
  const Launch* launch;
  const uint32* table;

  FERRULE_FUNCTION const uint32* rows_of_x() const {
    return table + 4 * (1 + launch->sizes.row_tiles);
  }
  FERRULE_FUNCTION const uint32* rows_of_product() const { return rows_of_x() + launch->sizes.m; }
  FERRULE_FUNCTION uint32 count() const { return table[0] * launch->sizes.column_tiles; }

  FERRULE_FUNCTION TilePlace place(uint32 index, int) const {
    const TileParameters& sizes = launch->sizes;
    const uint32 across = sizes.column_tiles;
    Vector<uint32, 4> tile = {};
    if (index < count()) tile = load_vector<4>(table + 4 * (1 + index / across));
    Offsets<int64, Launch::operands> at = {};
    launch->matrices.move(at, tile.lanes[0]);
    const int64 column = index % across * Columns;
    return {0,
            at.of[Launch::b],
            tile.lanes[1],
            column,
            0,
            sizes.k,
            tile.lanes[1],
            0,
            int(tile.lanes[2]),
            int(smaller<int64>(Columns, sizes.n - column))};
  }

  FERRULE_FUNCTION int64 skip(TilePlace, int64 depth) const { return depth; }
};

}  // namespace ferrule::shader
