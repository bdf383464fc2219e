// The GEMM of 16-bit floats for sm_90a.
//
// A threadgroup stays on its compute unit and takes tile after tile. One thread feeds a ring of
// blocks by TMA. Two warpgroups multiply them, half the rows each, and stage the tile. The other
// warps run the epilogue on it while the next is multiplied: see Note [Staged tiles]. The
// threadgroups of a cluster take tiles that lie one under another, and each fetches its share of b
// for all of them.
//
// Gathered rows of a and quantized weights are beyond TMA. Then a few warps feed the ring, each
// with every few blocks, so that several are on their way at once.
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

  template <int Lanes>
  static FERRULE_FUNCTION void put(T* block, int line, int position, Vector<T, Lanes> values) {
#pragma unroll
    for (int i = 0; i < Lanes; i += 8) {
      Vector<T, 8> chunk;
      copy_lanes<8>(chunk, 0, values, i);
      store_shared(chunk_at(block, line, position + i), chunk);
    }
  }
};

/// `Wgmma::run` is the instruction for a strip of a panel, which the host writes.
template <typename T, typename Product, typename Wgmma, bool AAlongDepth, bool BAlongDepth,
          bool MapsA, bool MapsB, int Rows, int Columns, int Stages, int Cluster>
class WgmmaGemm {
  using A = SwizzledBlock<T, AAlongDepth, Rows>;
  using B = SwizzledBlock<T, BAlongDepth, Columns>;
  static constexpr bool has_loaders = !MapsA || !MapsB;
  static constexpr int multiplying_warps = wgmma_threads / warp_size - wgmma_helper_warps;
  /// With more of them than stages, one could mistake an old phase of a barrier for its own.
  static constexpr int loading_warps = !has_loaders ? 1 : Stages < 4 ? Stages : 4;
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
      if (MapsA) prefetch_map(maps.a);
      if (MapsB) prefetch_map(maps.b);
      for (int stage = 0; stage < Stages; ++stage) {
        memory.filled[stage].start(has_loaders ? 2 : 1);
        memory.emptied[stage].start(Cluster * multiplying_warps);
      }
      memory.is_staged.start(multiplying_warps);
      memory.is_drained.start(finishing_warps);
    }
    publish_barriers<Cluster>(context);
  }

  /// `tiles.count()` and `tiles.place(index, rank)` give the stacks of tiles.
  template <typename SourceA, typename SourceB, typename Epilogue, typename Tiles>
  static FERRULE_FUNCTION void run(Context context, Memory& memory, const TensorMaps& maps,
                                   SourceA a, SourceB b, Epilogue epilogue, Tiles tiles,
                                   const TileParameters& sizes) {
    const int thread = context.thread_index().x;
    const int warp = __shfl_sync(0xffffffff, thread / warp_size, 0);
    if (warp < multiplying_warps) {
      if constexpr (Rows * Columns == 128 * 256) take_registers<160>();
      for_each_tile(context, tiles, [&, ring = Ring(), turn = 0](TilePlace tile) mutable {
        multiply(memory, ring, tile, warp, thread % warp_size, turn++ % 2);
      });
    } else {
      if constexpr (Rows * Columns == 128 * 256) give_up_registers<96>();
      const int helper = thread - multiplying_warps * warp_size;
      if (warp < multiplying_warps + finishing_warps) {
        for_each_tile(context, tiles, [&, turn = 0](TilePlace tile) mutable {
          for (int row = helper; row < Rows; row += finishing_warps * warp_size)
            epilogue.prefetch(row, tile);
          memory.is_staged.wait(turn++ % 2);
          epilogue.template run<finishing_warps>(context, helper, memory.staged, tile, sizes);
          arrive_as_warp(context, memory.is_drained);
        });
      } else if (has_loaders || thread % warp_size == 0) {
        feed(context, memory, maps, a, b, tiles, warp - multiplying_warps - finishing_warps,
             thread % warp_size);
      }
    }
  }

 private:
  using Ring = RingPosition<Stages>;

  template <typename Tiles, typename Visit>
  static FERRULE_FUNCTION void for_each_tile(Context context, Tiles tiles, Visit visit) {
    const uint32 group = context.group_index().x;
    const uint32 count = tiles.count();
#pragma unroll 1
    for (uint32 index = group / Cluster; index < count; index += context.grid_size().x / Cluster)
      visit(tiles.place(index, group % Cluster));
  }

  static FERRULE_FUNCTION void arrive_as_warp(Context context, Mbarrier& barrier) {
    context.warp_barrier();
    if (context.thread_index().x % warp_size == 0) barrier.arrive();
  }

  /// Starts to copy a block of rows that are gathered, and aligned.
  template <typename Source>
  static FERRULE_FUNCTION void start_rows(A& block, Source a, TilePlace tile, int lane, int first,
                                          int size) {
    uint32 rows[Rows / 8];
#pragma unroll
    for (int i = 0; i < Rows / 8; ++i)
      rows[i] = a.rows[tile.row + min(8 * i + lane / 4, tile.rows - 1)];
#pragma unroll
    for (int i = 0; i < Rows / 8 * 2; ++i) {
      const int position = i % 2 * 32 + lane % 4 * 8;
      const int line = i / 2 * 8 + lane / 4;
      const T* const from =
          a.data + rows[i / 2] * a.lead + first + (position < size ? position : 0);
      start_copy(A::chunk_at(block.elements, line, position), from,
                 position < size && line < tile.rows);
    }
  }

  template <typename SourceA, typename SourceB, typename Tiles>
  static FERRULE_FUNCTION void feed(Context context, Memory& memory, const TensorMaps& maps,
                                    SourceA a, SourceB b, Tiles tiles, int warp, int lane) {
    const int rank = context.group_index().x % Cluster;
    Ring ring;
    RingPosition<loading_warps> turn;
    for_each_tile(context, tiles, [&](TilePlace tile) {
#pragma unroll 1
      for (int done = 0; done < int(tile.depth);
           done += wgmma_box, ring.advance(), turn.advance()) {
        if (turn.stage != warp) continue;
        const int first = int(tile.first_depth) + done;
        const int size = smaller<int>(wgmma_box, int(tile.depth) - done);
        Mbarrier& filled = memory.filled[ring.stage];
        A& block_a = memory.a[ring.stage];
        B& block_b = memory.b[ring.stage];
        const auto start_copies = [&] {
          memory.emptied[ring.stage].wait(ring.parity ^ 1);
          if (lane == 0) {
            filled.arrive_expecting(MapsA * sizeof(A) + MapsB * sizeof(B));
            if (MapsA) block_a.template start_copy<1>(maps.a, 0, tile.a, tile.row, first, filled);
            if (MapsB)
              block_b.template start_copy<Cluster>(maps.b, rank, tile.b, tile.column, first,
                                                   filled);
          }
          if constexpr (!MapsA) start_rows(block_a, a, tile, lane, first, size);
        };
        if constexpr (MapsB) {
          start_copies();
        } else {
          BlockLoader<SourceB, BAlongDepth, Columns, wgmma_box, warp_size> loader;
          loader.fetch(b, lane, tile.b, tile.column, tile.columns, first, size);
          start_copies();
          loader.template commit<B>(context, b, lane, block_b.elements);
        }
        if constexpr (has_loaders) {
          if (!MapsA) asm volatile("cp.async.wait_all;" ::: "memory");
          publish_to_tensor_cores();
          arrive_as_warp(context, filled);
        }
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
