// The GEMM of 16-bit floats for sm_90a.
//
// A threadgroup stays on its compute unit and takes tile after tile. One thread feeds a ring of
// blocks by TMA. Two warpgroups multiply them, half the rows each, and stage the tile. The other
// warps run the epilogue on it while the next is multiplied: see Note [Staged tiles]. The
// threadgroups of a cluster take tiles that lie one under another, and each fetches its share of b
// for all of them.
//
// Gathered rows of a are beyond TMA unless they are in order, so a whole warpgroup copies them.
#pragma once

#include "ferrule/gpu/hopper.h"
#include "ferrule/gpu/mma_gemm.h"

namespace ferrule::shader {

/// The axes of a map are along a line, over the lines, and in steps of 16 bytes to a matrix.
struct TensorMaps {
  TensorMap a;
  TensorMap b;
};

/// Stands for the source of an operand that TMA fetches.
struct MappedSource {};

/// `Side` rows of a or columns of b, by 64 of the depth: boxes of 64 lines, as TMA swizzles them.
template <typename T, bool AlongDepth, int Side>
struct SwizzledBlock {
  enum : int { box_size = wgmma_box * wgmma_box, boxes = Side / wgmma_box };

  alignas(1024) T elements[boxes * box_size];

  /// For the part of the depth from `16 * step` on, and of the side from a box on.
  FERRULE_FUNCTION uint64 descriptor(int box, int step) const {
    return matrix_descriptor(shared_address(elements + box * box_size), box_size * sizeof(T)) +
           step * (AlongDepth ? 16 : 16 * wgmma_box) * sizeof(T) / 16;
  }

  template <int Receivers>
  FERRULE_FUNCTION void start_copy(const TensorMap& map, int rank, int64 origin, int first,
                                   int first_depth, Mbarrier& barrier) {
#pragma unroll
    for (int i = 0; i < boxes / Receivers; ++i) {
      const int box = rank * (boxes / Receivers) + i;
      const int side = first + box * wgmma_box;
      start_box_copy<Receivers>(elements + box * box_size, map, AlongDepth ? first_depth : side,
                                AlongDepth ? side : first_depth, int(origin / 8), barrier);
    }
  }

  /// Of 8 elements.
  static FERRULE_FUNCTION T* chunk_at(T* block, int line, int position) {
    return block + position / wgmma_box * box_size + line * wgmma_box +
           (position % wgmma_box ^ line % 8 * 8);
  }
};

/// `Threads` copy a tile's rows, which are gathered and aligned, into one block after another.
/// What the block's other lines hold does not matter, as their products are never read.
template <typename Block, int Threads>
struct RowGatherer {
  static constexpr int pace = Threads / 8;
  static constexpr int turns = Block::boxes * wgmma_box / pace;

  uint32 starts[turns];  ///< Of its rows, in chunks of 8 elements.

  template <typename Source>
  FERRULE_FUNCTION void find_rows(Source a, TilePlace tile, uint32 thread) {
    if (a.rows == nullptr) return;
#pragma unroll
    for (int turn = 0; turn < turns; ++turn)
      starts[turn] = a.rows[tile.row + min(int(turn * pace + thread / 8), tile.rows - 1)] *
                     uint32(a.unsorted.lead / 8);
  }

  /// Each thread arrives at `filled`, and the first twice. The depth has `rest` elements from
  /// `first` on.
  template <typename Source>
  FERRULE_FUNCTION void start(Block& block, const TensorMap& map, Source a, TilePlace tile,
                              uint32 thread, int first, int rest, Mbarrier& filled) const {
    const int boxes = a.rows == nullptr ? (tile.rows + wgmma_box - 1) / wgmma_box : 0;
    if (thread == 0) {
      filled.arrive_expecting(boxes * Block::box_size * 2);
      for (int box = 0; box < boxes; ++box)
        start_box_copy<1>(block.elements + box * Block::box_size, map, first,
                          int(tile.row) + box * wgmma_box, 0, filled);
    }
    if (a.rows == nullptr) return filled.arrive();
    const int position = thread % 8 * 8;
    auto* const to = Block::chunk_at(block.elements, thread / 8, position);
    const auto* const from = a.unsorted.data + first + (position < rest ? position : 0);
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      if (turn * pace % 32 == 0 && turn * pace >= tile.rows) break;
      start_copy(to + turn * pace * wgmma_box, from + 8 * uint64(starts[turn]), position < rest);
    }
    filled.arrive_after_copies();
  }
};

/// `tiles.count()` and `tiles.place(index, rank)` give the stacks of tiles.
template <int Cluster, typename Tiles, typename Visit>
FERRULE_FUNCTION void for_each_tile(Context context, Tiles tiles, Visit visit) {
  const uint32 group = context.group_index().x;
  const uint32 count = tiles.count();
#pragma unroll 1
  for (uint32 index = group / Cluster; index < count; index += context.grid_size().x / Cluster)
    visit(tiles.place(index, group % Cluster));
}

FERRULE_FUNCTION void arrive_as_warp(Context context, Mbarrier& barrier) {
  context.warp_barrier();
  if (context.thread_index().x % warp_size == 0) barrier.arrive();
}

/// So many warps run the epilogue on each tile, once it is staged.
template <int Cluster, int Warps, typename Memory, typename Epilogue, typename Tiles>
FERRULE_FUNCTION void finish_tiles(Context context, Memory& memory, Epilogue epilogue, Tiles tiles,
                                   const TileParameters& sizes, int thread) {
  for_each_tile<Cluster>(context, tiles, [&, turn = 0](TilePlace tile) mutable {
    for (int row = thread; row < tile.rows; row += Warps * warp_size) epilogue.prefetch(row, tile);
    memory.is_staged.wait(turn++ % 2);
    epilogue.template run<Warps>(context, thread, memory.staged, tile, sizes);
    arrive_as_warp(context, memory.is_drained);
  });
}

/// `Wgmma::run` is the instruction for a strip of a panel, which the host writes.
template <typename T, typename Product, typename Wgmma, bool AAlongDepth, bool BAlongDepth,
          bool MapsA, int Rows, int Columns, int Stages, int Cluster>
class WgmmaGemm {
  using A = SwizzledBlock<T, AAlongDepth, Rows>;
  using B = SwizzledBlock<T, BAlongDepth, Columns>;

  static constexpr int multiplying_warps = wgmma_threads / warp_size - wgmma_helper_warps;
  static constexpr int loading_warps = MapsA ? 1 : warpgroup_size / warp_size;
  static constexpr int finishing_warps = wgmma_helper_warps - loading_warps;
  static constexpr int strips = Rows / 2 / wgmma_box;  ///< Of 64 rows, for each warpgroup.
  static constexpr int width = Columns < wgmma_width ? Columns : int(wgmma_width);
  static constexpr int panels = Columns / width;

 public:
  struct Memory {
    A a[Stages];
    B b[Stages];
    StagedTile<Product, Rows, Columns, 1> staged;
    Mbarrier filled[Stages];
    Mbarrier emptied[Stages];
    Mbarrier is_staged;
    Mbarrier is_drained;
  };

  /// It may run before the kernel ahead has ended.
  static FERRULE_FUNCTION void start(Context context, Memory& memory, const TensorMaps& maps) {
    if (context.thread_index().x == 0) {
      prefetch_map(maps.a);
      prefetch_map(maps.b);
      for (int stage = 0; stage < Stages; ++stage) {
        memory.filled[stage].start(MapsA ? 1 : 2 + warpgroup_size);
        memory.emptied[stage].start(Cluster * multiplying_warps);
      }
      memory.is_staged.start(multiplying_warps);
      memory.is_drained.start(finishing_warps);
    }
    publish_barriers<Cluster>(context);
  }

  template <typename SourceA, typename Epilogue, typename Tiles>
  static FERRULE_FUNCTION void run(Context context, Memory& memory, const TensorMaps& maps,
                                   SourceA a, MappedSource, Epilogue epilogue, Tiles tiles,
                                   const TileParameters& sizes) {
    const int thread = context.thread_index().x;
    const int warp = __shfl_sync(0xffffffff, thread / warp_size, 0);
    if (warp < multiplying_warps) {
      if constexpr (Rows * Columns == 128 * 256) take_registers<160>();
      for_each_tile<Cluster>(context, tiles, [&, ring = Ring(), turn = 0](TilePlace tile) mutable {
        multiply(memory, ring, tile, warp, thread % warp_size, turn++ % 2);
      });
    } else {
      if constexpr (Rows * Columns == 128 * 256) give_up_registers<96>();
      const int helper = thread - multiplying_warps * warp_size;
      if (warp < multiplying_warps + finishing_warps) {
        finish_tiles<Cluster, finishing_warps>(context, memory, epilogue, tiles, sizes, helper);
      } else if (!MapsA || thread % warp_size == 0) {
        feed(context, memory, maps, a, tiles, helper - finishing_warps * warp_size);
      }
    }
  }

 private:
  using Ring = RingPosition<Stages>;

  template <typename SourceA, typename Tiles>
  static FERRULE_FUNCTION void feed(Context context, Memory& memory, const TensorMaps& maps,
                                    SourceA a, Tiles tiles, uint32 thread) {
    const int rank = context.group_index().x % Cluster;
    Ring ring;
    for_each_tile<Cluster>(context, tiles, [&](TilePlace tile) {
      RowGatherer<A, warpgroup_size> gatherer;
      if constexpr (!MapsA) gatherer.find_rows(a, tile, thread);
#pragma unroll 1
      for (int done = 0; done < int(tile.depth); done += wgmma_box, ring.advance()) {
        const int first = int(tile.first_depth) + done;
        Mbarrier& filled = memory.filled[ring.stage];
        A& block = memory.a[ring.stage];
        memory.emptied[ring.stage].wait(ring.parity ^ 1);
        if (thread == 0) {
          filled.arrive_expecting(MapsA * sizeof(A) + sizeof(B));
          if (MapsA) block.template start_copy<1>(maps.a, 0, tile.a, tile.row, first, filled);
          memory.b[ring.stage].template start_copy<Cluster>(maps.b, rank, tile.b, tile.column,
                                                            first, filled);
        }
        if constexpr (!MapsA)
          gatherer.start(block, maps.a, a, tile, thread, first, int(tile.depth) - done, filled);
      }
    });
    // The threadgroup must outlast the others' arrivals at its barriers.
    for (int i = 0; i < Stages && Cluster > 1; ++i, ring.advance())
      memory.emptied[ring.stage].wait(ring.parity ^ 1);
  }

  static FERRULE_FUNCTION void multiply(Memory& memory, Ring& ring, TilePlace tile, int warp,
                                        int lane, uint32 parity) {
    float sums[strips * panels][width / 2];
    const int first_strip = warp / 4 * strips;
#pragma unroll 1
    for (int done = 0; done < int(tile.depth); done += wgmma_box, ring.advance()) {
      memory.filled[ring.stage].wait(ring.parity);
      begin_wgmmas();
#pragma unroll
      for (int step = 0; step < wgmma_box / 16; ++step) {
#pragma unroll
        for (int i = 0; i < strips * panels; ++i) {
          Wgmma::run(sums[i], memory.a[ring.stage].descriptor(first_strip + i / panels, step),
                     memory.b[ring.stage].descriptor(i % panels * width / wgmma_box, step),
                     step != 0 || done != 0);
        }
      }
      finish_wgmmas(sums);
      if (Cluster == 1 && lane == 0) memory.emptied[ring.stage].arrive();
      if (Cluster > 1 && lane < Cluster) memory.emptied[ring.stage].arrive_in(lane);
    }
    memory.is_drained.wait(parity ^ 1);
#pragma unroll
    for (int i = 0; i < strips * panels; ++i) {
      stage(memory.staged.elements[0] + (first_strip + i / panels) * wgmma_box + warp % 4 * 16,
            i % panels * width, sums[i], lane);
    }
    __syncwarp();
    if (lane == 0) memory.is_staged.arrive();
  }

  /// A warp has 16 rows, which lie in its registers as those of `mma.sync` do.
  template <typename Row>
  static FERRULE_FUNCTION void stage(Row* rows, int first, const float (&sums)[width / 2],
                                     int lane) {
#pragma unroll
    for (int j = 0; j < width / 16; ++j) {
      Fragment fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Vector<float, 2> pair = {{sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]}};
        if constexpr (is_half<Product>) {
          fragment.blocks[i] = narrow<Product>(pair).pairs[0];
        } else {
          store_shared(&rows[i % 2 * 8 + lane / 4][first + 16 * j + i / 2 * 8 + lane % 4 * 2],
                       pair);
        }
      }
      if (is_half<Product>)
        store_fragment(&rows[lane % 16][first + 16 * j + lane / 16 * 8], fragment);
    }
  }
};

}  // namespace ferrule::shader
