// What the GEMMs need for weights that are quantized, or picked from a stack by indices, or both.
//
// Note [Groups]
// The rows that meet one matrix of a stack, as an expert's tokens do, are a *group*. `group_rows`
// sorts them into a table of words, which has
//   the number of row tiles, whether the rows are in order as they lie, and two spare words;
//   for each of up to `row_tiles` tiles its matrix, its first sorted row, its rows, and a spare
//   word; and unless they are in order, for each sorted row its row of x, and then for each its row
//   of the product.
// So the host need not know the counts, and neither x nor the product is copied.
#pragma once

#include "ferrule/gpu/code_blocks.h"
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

/// A source whose lines are the sorted rows of another.
template <typename Source>
struct GatheredSource : Source {
  const uint32* rows;  ///< Null if they are in order.

  FERRULE_FUNCTION typename Source::Held fetch(int64, int64 line, int64 position, int count) const {
    return Source::fetch(0, count > 0 && rows != nullptr ? rows[line] : line, position, count);
  }
};

/// As `BatchTiles`. The launch has all the rows as m, and the stack as its batch. A place has
/// the number of its matrix as its `row_tile`.
template <int Columns, typename Launch>
struct GroupTiles {
  const Launch* launch;
  const uint32* table;

  FERRULE_FUNCTION const uint32* rows_of_x() const { return order_at(0); }
  FERRULE_FUNCTION const uint32* rows_of_product() const { return order_at(launch->sizes.m); }
  FERRULE_FUNCTION const uint32* order_at(int64 offset) const {
    return table[1] != 0 ? nullptr : table + 4 * (1 + launch->sizes.row_tiles) + offset;
  }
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
            tile.lanes[0],
            int(tile.lanes[2]),
            int(smaller<int64>(Columns, sizes.n - column))};
  }

  FERRULE_FUNCTION int64 skip(TilePlace, int64 depth) const { return depth; }
};

}  // namespace ferrule::shader
