// What every GEMM of ours does with a tile of the product: finds it, and runs the epilogue on it.
//
// Note [Staged tiles]
// The sums go from registers to shared memory, and the epilogue reads them back by rows. So one
// short loop serves every kind of main loop, its loads and stores are coalesced, it compiles
// quickly, and other warps can run it while the next tile is multiplied.
#pragma once

#include "ferrule/gpu/gemm_parameters.h"
#include "ferrule/gpu/matrix_programs.h"

namespace ferrule::shader {

/// `matrices` goes over the batch, and then over the parts of a split depth. The products of those
/// lie one under another.
template <int Axes>
struct TileLaunch {
  enum : int { a, b, first_depth, operands };

  TileParameters sizes;
  Walk<int64, operands, Axes> matrices;
};

struct TilePlace {
  int64 a;  ///< Where the operands' matrices start.
  int64 b;
  int64 row;  ///< Of its first element, in its matrix.
  int64 column;
  int64 first_depth;
  int64 depth;
  int64 row_in_batch;
  int64 row_tile;  ///< Also in the batch.
  int rows;        ///< How many are inside the matrix, which may be none.
  int columns;
};

/// The tiles of a batch of matrices, in stacks of `Stack`. They go down a band of rows first, so
/// that those that run together share their operands.
template <int Rows, int Columns, int Stack, typename Launch>
struct BatchTiles {
  FERRULE_CONSTANT Launch* launch;

  /// Of the stacks.
  FERRULE_FUNCTION uint32 count() const {
    return uint32(launch->sizes.row_tiles) / Stack * launch->sizes.column_tiles *
           uint32(launch->matrices.count);
  }

  FERRULE_FUNCTION TilePlace place(uint32 index, int rank) const {
    constexpr uint32 band = 16 / Stack;
    FERRULE_CONSTANT TileParameters& sizes = launch->sizes;
    const uint32 stacks = uint32(sizes.row_tiles) / Stack;
    const uint32 across = sizes.column_tiles;
    const uint32 matrix = index / (stacks * across);
    index -= matrix * stacks * across;
    const uint32 top = index / across / band * band;
    const uint32 height = smaller(band, stacks - top);
    index -= top * across;
    const uint32 row_tile = (top + index % height) * Stack + rank;

    Offsets<int64, Launch::operands> at = {};
    launch->matrices.move(at, matrix);
    const int64 row = int64(row_tile) * Rows;
    const int64 column = int64(index / height) * Columns;
    return {at.of[Launch::a],
            at.of[Launch::b],
            row,
            column,
            at.of[Launch::first_depth],
            smaller(sizes.span, sizes.k - at.of[Launch::first_depth]),
            matrix * sizes.m + row,
            int64(matrix) * sizes.row_tiles + row_tile,
            int(smaller<int64>(Rows, sizes.m - row)),
            int(smaller<int64>(Columns, sizes.n - column))};
  }
};

/// A tile is the sum of its slices, each of which had a share of the depth.
template <typename T, int Rows, int Columns, int Slices>
struct alignas(16) StagedTile {
  using Element = T;
  enum : int { rows = Rows, columns = Columns, slices = Slices };
  enum : int { lead = Columns + (Columns < 32 ? 0 : 8) };

  T elements[Slices][Rows][lead];
};

template <int Lanes, bool Aligned, typename T>
FERRULE_FUNCTION Vector<T, Lanes> load_shared(FERRULE_SHARED const T* from, int step) {
  Vector<T, Lanes> values = {};
  if constexpr (Aligned) {
    values = *reinterpret_cast<FERRULE_SHARED const Vector<T, Lanes>*>(from);
  } else {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) values.set(i, from[i * step]);
  }
  return values;
}

template <int Lanes, typename T>
FERRULE_FUNCTION void store_shared(FERRULE_SHARED T* to, Vector<T, Lanes> values) {
  *reinterpret_cast<FERRULE_SHARED Vector<T, Lanes>*>(to) = values;
}

template <typename Program>
struct TileEpilogue {
  using Product = typename Program::Matrix;
  enum : int { lanes = Program::lanes };

  typename Program::Buffers buffers;
  FERRULE_CONSTANT typename Program::Parameters* parameters;

  /// `thread_number` counts through the `Warps` warps that call it.
  template <int Warps, typename Staged>
  FERRULE_FUNCTION void run(Context context, int thread_number, FERRULE_SHARED Staged& staged,
                            TilePlace tile, FERRULE_CONSTANT TileParameters& sizes) const {
    constexpr int width = Staged::columns / lanes;
    constexpr int teams = Warps * warp_size / width;
    constexpr int turns = (Staged::rows + teams - 1) / teams;
    constexpr int unroll = turns < Program::unroll ? turns : Program::unroll;
    // Lanes are spaced as in Note [Chunks].
    constexpr int step = Program::aligned ? 1 : width;
    const int warp = thread_number / warp_size;
    const int member = thread_number % width;
    const int team_in_warp = thread_number % warp_size / width;
    const int first = Program::aligned ? member * lanes : member;
    const int count = Program::aligned ? (first < tile.columns ? int(lanes) : 0)
                                       : (tile.columns - first + step - 1) / step;

    typename Program::Totals totals = Program::begin();
#pragma unroll 1
    for (int top = warp * (warp_size / width); top < tile.rows; top += unroll * teams) {
      typename Program::Place places[unroll];
      typename Program::Inputs inputs[unroll];
#pragma unroll
      for (int u = 0; u < unroll; ++u) {
        const int row = top + u * teams + team_in_warp;
        places[u] = matrix_place<Program>(*parameters, tile.row_in_batch + row, tile.column + first,
                                          row < tile.rows ? count : 0, step);
        places[u].part = tile.column / Staged::columns;
        places[u].is_leader = member == 0 && row < tile.rows;
        inputs[u] = Program::load(buffers, places[u], *parameters);
      }
#pragma unroll
      for (int u = 0; u < unroll; ++u) {
        if (top + u * teams >= tile.rows) break;
        Vector<Product, lanes> product = read(staged, top + u * teams + team_in_warp, first, step);
        Program::template run<width>(context, product, inputs[u], totals, buffers, places[u],
                                     *parameters);
      }
    }
    auto place = matrix_place<Program>(*parameters, 0, tile.column + first, count, step);
    place.part = (tile.row_tile * Warps + warp) * sizes.n;
    place.is_leader = team_in_warp == 0;
    Program::template end<width>(context, totals, buffers, place);
  }

  FERRULE_FUNCTION void prefetch(int row, TilePlace tile) const {
    if (row >= tile.rows) return;
    Program::prefetch(buffers, matrix_place<Program>(*parameters, tile.row_in_batch + row,
                                                     tile.column, tile.columns, 1));
  }

 private:
  template <typename Staged>
  static FERRULE_FUNCTION Vector<Product, lanes> read(FERRULE_SHARED Staged& staged, int row,
                                                      int first, int step) {
    row = smaller<int>(row, Staged::rows - 1);
    auto sums = load_shared<lanes, Program::aligned>(&staged.elements[0][row][first], step);
    if constexpr (is_half<typename Staged::Element>) {
      return sums;
    } else {
#pragma unroll
      for (int slice = 1; slice < Staged::slices; ++slice) {
        const auto more =
            load_shared<lanes, Program::aligned>(&staged.elements[slice][row][first], step);
#pragma unroll
        for (int i = 0; i < lanes; ++i) sums.lanes[i] += more.lanes[i];
      }
      return narrow<Product>(sums);
    }
  }
};

}  // namespace ferrule::shader
