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

  /// The first place along the tile's depth, from that one on, that is not left out.
  FERRULE_FUNCTION int64 skip(TilePlace, int64 depth) const { return depth; }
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
  enum : int { lanes = Program::lanes, piece = Program::piece };

  typename Program::Buffers buffers;
  FERRULE_CONSTANT typename Program::Parameters* parameters;
  /// Unless it is null, the row of the product for each row of the tiles.
  FERRULE_DEVICE const uint32* order;

  /// `thread_number` counts through the `Warps` warps that call it.
  template <int Warps, typename Staged>
  FERRULE_FUNCTION void run(Context context, int thread_number, FERRULE_SHARED Staged& staged,
                            TilePlace tile, FERRULE_CONSTANT TileParameters& sizes) const {
    constexpr int width = Staged::columns / lanes;
    constexpr int teams = Warps * warp_size / width;
    const int warp = thread_number / warp_size;
    const int team_in_warp = thread_number % warp_size / width;
    const Member member = member_of<width>(thread_number % width, tile);

    typename Program::Totals totals = Program::begin();
    int top = warp * (warp_size / width);
    auto next = Program::load(buffers, place_at(tile, top + team_in_warp, member), *parameters);
#pragma unroll 1
    for (; top < tile.rows; top += teams) {
      const int row = top + team_in_warp;
      const typename Program::Inputs inputs = next;
      next = Program::load(buffers, place_at(tile, row + teams, member), *parameters);
      auto place = place_at(tile, row, member);
      place.part = tile.column / Staged::columns;
      place.is_leader = member.first == 0 && row < tile.rows;
      Vector<Product, lanes> product = read(staged, row, member);
      Program::template run<width>(context, product, inputs, totals, buffers, place, *parameters);
    }
    auto place = matrix_place<Program>(*parameters, 0, tile.column + member.first, member.count,
                                       member.step, member.gap);
    place.part = (tile.row_tile * Warps + warp) * sizes.n;
    place.is_leader = team_in_warp == 0;
    Program::template end<width>(context, totals, buffers, place);
  }

  FERRULE_FUNCTION void prefetch(int row, TilePlace tile) const {
    if (row < tile.rows) Program::prefetch(buffers, place_at(tile, row, {0, tile.columns, 1, 0}));
  }

 private:
  /// The columns that a thread takes in each of its rows, as `MatrixPlace` has them.
  struct Member {
    int first;
    int count;
    int step;
    int gap;
  };

  /// Unaligned lanes are spaced as in Note [Chunks].
  template <int Width>
  static FERRULE_FUNCTION Member member_of(int index, TilePlace tile) {
    constexpr int run = Program::aligned ? piece : 1;
    const int runs = (tile.columns - index * run + run * Width - 1) / (run * Width);
    return {index * run, runs * run, Program::aligned ? 1 : Width, piece * Width};
  }

  FERRULE_FUNCTION typename Program::Place place_at(TilePlace tile, int row, Member member) const {
    int64 own = tile.row_in_batch + row;
    if (order != nullptr && row < tile.rows) own = order[own];
    const int count = row < tile.rows ? member.count : 0;
    return matrix_place<Program>(*parameters, own, tile.column + member.first, count, member.step,
                                 member.gap);
  }

  template <typename Staged>
  static FERRULE_FUNCTION Vector<Product, lanes> read(FERRULE_SHARED Staged& staged, int row,
                                                      Member member) {
    row = smaller<int>(row, Staged::rows - 1);
    Vector<Product, lanes> product;
#pragma unroll
    for (int i = 0; i < lanes; i += piece) {
      const int first = member.first + i / piece * member.gap;
      auto sums =
          load_shared<piece, Program::aligned>(&staged.elements[0][row][first], member.step);
      if constexpr (is_half<typename Staged::Element>) {
        copy_lanes<piece>(product, i, sums, 0);
      } else {
#pragma unroll
        for (int slice = 1; slice < Staged::slices; ++slice) {
          const auto more = load_shared<piece, Program::aligned>(
              &staged.elements[slice][row][first], member.step);
#pragma unroll
          for (int j = 0; j < piece; ++j) sums.lanes[j] += more.lanes[j];
        }
        copy_lanes<piece>(product, i, narrow<Product>(sums), 0);
      }
    }
    return product;
  }
};

}  // namespace ferrule::shader
