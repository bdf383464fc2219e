// The portable GEMM. A threadgroup takes a tile of the product. Blocks of the operands go from
// their sources through registers to shared memory, while a *core* multiplies the blocks before
// them.
//
// A tile with too few elements for all the threads is cut into *slices* along the depth.
#pragma once

#include "ferrule/gpu/masked_tiles.h"
#include "ferrule/gpu/patch_source.h"
#include "ferrule/gpu/tile_sources.h"

namespace ferrule::shader {

/// A block for `FmaCore`: lines along its side, whichever way the operand's run.
template <typename Sum, bool AlongDepth, int Side, int Depth>
struct FmaBlock {
  using Element = Sum;
  enum : int { lead = Side + 4, size = Depth * lead };

  template <typename T, int Lanes>
  static FERRULE_FUNCTION void put(FERRULE_SHARED Sum* block, int line, int position,
                                   Vector<T, Lanes> chunk) {
    Vector<Sum, Lanes> wide;
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      wide.lanes[i] = chunk.wide(i);
      if (AlongDepth) block[(position + i) * lead + line] = wide.lanes[i];
    }
    if (!AlongDepth) store_shared(block + line * lead + position, wide);
  }
};

/// A core whose threads all multiply first, and read shared memory as they wrote it.
struct InStep {
  enum : int { stages = 2 };

  static FERRULE_FUNCTION bool refills_first(int /*thread_number*/) { return false; }
  static FERRULE_FUNCTION void publish() {}
};

/// Multiplies with plain arithmetic. A thread has `Down` by `Across` squares of 4 by 4 sums.
template <typename Sum, int Rows, int Columns, int Depth, int Down, int Across>
struct FmaCore : InStep {
  enum : int {
    rows = Rows,
    columns = Columns,
    depth = Depth,
    height = Rows / (4 * Down),
    width = Columns / (4 * Across),
    slices = gemm_tile_threads / (height * width),
  };
  template <bool AlongDepth, int Side>
  using Block = FmaBlock<Sum, AlongDepth, Side, Depth>;
  using Staged = StagedTile<Sum, Rows, Columns, slices>;

  Vector<Sum, 4> sums[4 * Down][Across];

  template <typename A, typename B>
  FERRULE_FUNCTION void multiply(int thread_number, FERRULE_SHARED const Sum* a,
                                 FERRULE_SHARED const Sum* b) {
    const int slice = thread_number / (height * width);
    a += slice * A::lead + thread_number / width % height * 4;
    b += slice * B::lead + thread_number % width * 4;
#pragma unroll 8
    for (int k = 0; k < Depth; k += slices) {
      Vector<Sum, 4> left[Down];
      Vector<Sum, 4> right[Across];
#pragma unroll
      for (int i = 0; i < Down; ++i)
        left[i] = load_shared<4, true>(a + k * A::lead + i * height * 4, 1);
#pragma unroll
      for (int j = 0; j < Across; ++j)
        right[j] = load_shared<4, true>(b + k * B::lead + j * width * 4, 1);
#pragma unroll
      for (int i = 0; i < 4 * Down; ++i) {
#pragma unroll
        for (int j = 0; j < 4 * Across; ++j) {
          sums[i][j / 4].lanes[j % 4] = math::fma(
              left[i / 4].lanes[i % 4], right[j / 4].lanes[j % 4], sums[i][j / 4].lanes[j % 4]);
        }
      }
    }
  }

  FERRULE_FUNCTION void stage(int thread_number, FERRULE_SHARED Staged& staged) const {
    const int slice = thread_number / (height * width);
#pragma unroll
    for (int i = 0; i < 4 * Down; ++i) {
      const int row = (i / 4 * height + thread_number / width % height) * 4 + i % 4;
#pragma unroll
      for (int j = 0; j < Across; ++j)
        store_shared(&staged.elements[slice][row][(j * width + thread_number % width) * 4],
                     sums[i][j]);
    }
  }
};

template <typename Core, bool AAlongDepth, bool BAlongDepth>
struct TiledGemm {
  using A = typename Core::template Block<AAlongDepth, Core::rows>;
  using B = typename Core::template Block<BAlongDepth, Core::columns>;

  struct alignas(16) alignas(typename A::Element) Blocks {
    typename A::Element a[A::size];
    typename B::Element b[B::size];
  };
  union Memory {
    Blocks blocks[Core::stages];
    typename Core::Staged staged;
  };

  template <typename SourceA, typename SourceB, typename Epilogue, typename Tiles>
  static FERRULE_FUNCTION void run(Context context, FERRULE_SHARED Memory& memory, SourceA a,
                                   SourceB b, Epilogue epilogue, Tiles tiles,
                                   FERRULE_CONSTANT TileParameters& sizes) {
    constexpr int depth = Core::depth;
    const TilePlace tile = tiles.place(context.group_index().x, 0);
    if (tile.rows <= 0) return;
    const int thread_number = context.thread_index().x;
    BlockLoader<SourceA, AAlongDepth, Core::rows, depth, gemm_tile_threads> from_a;
    BlockLoader<SourceB, BAlongDepth, Core::columns, depth, gemm_tile_threads> from_b;
    Core core = {};
    const bool refills_first = Core::refills_first(thread_number);
    int turn = 0;
    bool is_fetched = false;
    bool is_committed = false;
    // A round multiplies one block, commits the next, and fetches the one after that.
#pragma unroll 1
    for (int64 done = tiles.skip(tile, 0); done < tile.depth || is_fetched || is_committed;) {
      FERRULE_SHARED Blocks& full = memory.blocks[turn];
      turn = (turn + 1) % Core::stages;
      FERRULE_SHARED Blocks& next = memory.blocks[turn];
      const bool has_more = done < tile.depth;
#pragma unroll
      for (int chance = 0; chance < 2; ++chance) {
        if (chance == 1 && is_committed) {
          core.template multiply<A, B>(thread_number, full.a, full.b);
          if (Core::stages == 1) context.barrier();
        }
        if (refills_first != (chance == 0)) continue;
        if (is_fetched) {
          from_a.template commit<A>(context, a, thread_number, next.a);
          from_b.template commit<B>(context, b, thread_number, next.b);
          Core::publish();
        }
        if (has_more) {
          const int size = int(smaller<int64>(depth, tile.depth - done));
          const int64 first = tile.first_depth + done;
          from_a.fetch(a, thread_number, tile.a, tile.row, tile.rows, first, size);
          from_b.fetch(b, thread_number, tile.b, tile.column, tile.columns, first, size);
        }
      }
      context.barrier();
      is_committed = is_fetched;
      is_fetched = has_more;
      if (has_more) done = tiles.skip(tile, done + depth);
    }
    core.stage(thread_number, memory.staged);
    context.barrier();
    epilogue.template run<gemm_tile_threads / warp_size>(context, thread_number, memory.staged,
                                                         tile, sizes);
  }
};

}  // namespace ferrule::shader

#ifdef __METAL_VERSION__
#include "ferrule/gpu/matrix_core.h"
#endif
