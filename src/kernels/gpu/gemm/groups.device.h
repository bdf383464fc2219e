// Products with a stack of matrices, each of which meets some of the rows.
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

#include "ferrule/gpu/product_tiles.h"

namespace ferrule::shader {

/// A source whose lines are the sorted rows of another.
template <typename Source>
struct GatheredSource {
  using Element = typename Source::Element;
  using Held = typename Source::Held;
  enum : int { lanes = Source::lanes };

  Source unsorted;
  FERRULE_DEVICE const uint32* rows;  ///< Null if they are in order.

  FERRULE_FUNCTION Held fetch(int64, int64 line, int64 position, int count) const {
    return unsorted.fetch(0, count > 0 && rows != nullptr ? rows[line] : line, position, count);
  }
  FERRULE_FUNCTION Vector<Element, lanes> finish(Context context, Held held, int count) const {
    return unsorted.finish(context, held, count);
  }
};

/// As `BatchTiles`. The launch has all the rows as m, and the stack as its batch. A place has
/// the number of its matrix as its `row_tile`.
template <int Columns, typename Launch>
struct GroupTiles {
  FERRULE_CONSTANT Launch* launch;
  FERRULE_DEVICE const uint32* table;

  FERRULE_FUNCTION FERRULE_DEVICE const uint32* rows_of_x() const { return order_at(0); }
  FERRULE_FUNCTION FERRULE_DEVICE const uint32* rows_of_product() const {
    return order_at(launch->sizes.m);
  }
  FERRULE_FUNCTION FERRULE_DEVICE const uint32* order_at(int64 offset) const {
    return table[1] != 0 ? nullptr : table + 4 * (1 + launch->sizes.row_tiles) + offset;
  }
  FERRULE_FUNCTION uint32 count() const { return table[0] * launch->sizes.column_tiles; }

  FERRULE_FUNCTION TilePlace place(uint32 index, int) const {
    FERRULE_CONSTANT TileParameters& sizes = launch->sizes;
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

struct GroupingMemory {
  uint32 counts[most_groups];
  uint32 totals[2][grouping_threads / warp_size];
  uint32 disorder;  ///< The warps that saw a pair out of order.
};

/// Counts the pair in its group, and gives the count before it. Neighbours of one group, as sorted
/// indices have them, share an atomic. The whole warp calls it together.
FERRULE_FUNCTION uint32 count_pair(Context context, FERRULE_SHARED uint32* counts, uint32 group,
                                   bool exists) {
  const uint32 lane = context.thread_index().x % warp_size;
  const bool starts =
      context.shuffle(group, (lane - 1) % warp_size) != group || lane == 0 || !exists;
  const uint32 heads = context.ballot(starts);
  const uint32 head = 31 - math::leading_zeros(heads << (31 - lane)) - (31 - lane);
  const uint32 later = heads >> lane >> 1;
  const uint32 length = later != 0 ? 32 - math::leading_zeros(later & -later) : warp_size - lane;
  const uint32 before = starts && exists ? count_atomically(counts + group, length) : 0;
  return context.shuffle(before, head) + lane - head;
}

/// With `Places`, the counts start where the groups do, and it fills in the sorted rows. Says
/// whether the pairs that this thread saw are in order.
template <bool Places>
FERRULE_FUNCTION bool count_pairs(Context context, FERRULE_SHARED uint32* counts,
                                  FERRULE_DEVICE const uint32* left_indices,
                                  FERRULE_DEVICE const uint32* right_indices,
                                  FERRULE_DEVICE uint32* table,
                                  FERRULE_CONSTANT GroupingParameters& sizes) {
  constexpr int unroll = 8;
  const uint32 member = context.thread_index().x;
  FERRULE_DEVICE uint32* const sources = table + 4 * (1 + sizes.row_tiles);
  FERRULE_DEVICE uint32* const places = sources + sizes.pairs * sizes.m;
  bool is_in_order = true;
  for (uint32 first = member; first - member < sizes.pairs; first += unroll * grouping_threads) {
    uint32 lefts[unroll];
    uint32 rights[unroll];
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      const uint32 pair = smaller<uint32>(first + u * grouping_threads, sizes.pairs - 1);
      lefts[u] = smaller<uint32>(left_indices[pair], sizes.lefts - 1);
      rights[u] = smaller<uint32>(right_indices[pair], sizes.rights - 1);
      is_in_order &= lefts[u] == pair && right_indices[pair - (pair != 0)] <= right_indices[pair];
    }
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      const uint32 pair = first + u * grouping_threads;
      const uint32 place = count_pair(context, counts, rights[u], pair < sizes.pairs);
#pragma unroll 1
      for (uint32 row = 0; Places && pair < sizes.pairs && row < sizes.m; ++row) {
        sources[place * sizes.m + row] = lefts[u] * sizes.m + row;
        places[place * sizes.m + row] = pair * sizes.m + row;
      }
    }
  }
  return is_in_order;
}

/// Of the values of the threads before this one.
FERRULE_FUNCTION uint32 sum_before(Context context, FERRULE_SHARED uint32* totals, uint32 value) {
  const uint32 member = context.thread_index().x;
  uint32 sum = value;
#pragma unroll
  for (int step = 1; step < warp_size; step *= 2) {
    const uint32 other = context.shuffle(sum, (member - step) % warp_size);
    if (member % warp_size >= step) sum += other;
  }
  if (member % warp_size == warp_size - 1) totals[member / warp_size] = sum;
  context.barrier();
  for (uint32 warp = 0; warp < member / warp_size; ++warp) sum += totals[warp];
  return sum - value;
}

/// One threadgroup fills the table of Note [Groups], by a counting sort. Where a row falls within
/// its group varies from run to run, but that changes no result.
FERRULE_FUNCTION void group_rows(Context context, FERRULE_SHARED GroupingMemory& memory,
                                 FERRULE_DEVICE const uint32* left_indices,
                                 FERRULE_DEVICE const uint32* right_indices,
                                 FERRULE_DEVICE uint32* table,
                                 FERRULE_CONSTANT GroupingParameters& sizes) {
  constexpr int share = most_groups / grouping_threads;
  const uint32 member = context.thread_index().x;
  FERRULE_SHARED uint32* const own = memory.counts + member * share;
  for (int i = 0; i < share; ++i) own[i] = 0;
  if (member == 0) memory.disorder = 0;
  context.barrier();
  const bool sees_order =
      count_pairs<false>(context, memory.counts, left_indices, right_indices, table, sizes);
  if (context.ballot(!sees_order) != 0 && member % warp_size == 0)
    count_atomically(&memory.disorder);
  context.barrier();
  const bool is_in_order = memory.disorder == 0;
  uint32 pairs = 0;
  uint32 tiles = 0;
  for (int i = 0; i < share; ++i) {
    pairs += own[i];
    tiles += (own[i] * sizes.m + sizes.tile_rows - 1) / sizes.tile_rows;
  }
  pairs = sum_before(context, memory.totals[0], pairs);
  tiles = sum_before(context, memory.totals[1], tiles);
  for (int i = 0; i < share; ++i) {
    const uint32 rows = own[i] * sizes.m;
    for (uint32 row = 0; row < rows; row += sizes.tile_rows) {
      store_vector(table + 4 * ++tiles,
                   Vector<uint32, 4>{{member * share + i, pairs * sizes.m + row,
                                      smaller<uint32>(rows - row, sizes.tile_rows), 0}});
    }
    const uint32 count = own[i];
    own[i] = pairs;
    pairs += count;
  }
  if (member == grouping_threads - 1) store_vector(table, Vector<uint32, 2>{{tiles, is_in_order}});
  if (is_in_order) return;
  context.barrier();
  count_pairs<true>(context, memory.counts, left_indices, right_indices, table, sizes);
}

}  // namespace ferrule::shader
