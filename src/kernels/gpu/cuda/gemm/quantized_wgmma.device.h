// The GEMM of quantized weights for sm_90a.
//
// It computes the transposed product, so that the weights are the operand which wgmma takes from
// registers. They pass through shared memory only as codes, and each is made a float once for a
// tile. The rows of x are the instruction's columns, so a tile with few of them takes a narrower
// one. The rest is as in wgmma_gemm.h.
#pragma once

#include "ferrule/gpu/code_blocks.h"
#include "ferrule/gpu/quantized_gemm.h"

namespace ferrule::shader {

/// `Wgmma::run` is the instruction, for each width from `Rows` down to `FewestRows` in steps of 32.
/// A block of codes has `Length` from each line. If `Across`, the lines run across the depth.
template <typename Format, typename Product, typename Wgmma, bool Across, bool Aligned, bool MapsA,
          int Rows, int FewestRows, int Length, int Stages, int CodeStages>
class QuantizedWgmma {
  using T = typename Format::Element;
  using A = SwizzledBlock<T, true, Rows>;
  static constexpr int bits = Format::bits;
  static constexpr int columns = 2 * wgmma_box;
  static constexpr int code_depth = Across ? wgmma_box : Length;
  using Codes = CodeBlock<Format, Across ? code_depth : columns, Length>;
  struct alignas(128) CodeStage : Codes {};
  /// Two warps bring the rows of x. Two others take turns with the blocks of codes.
  static constexpr int row_threads = 2 * warp_size;
  static constexpr int multiplying_warps = 8;
  static constexpr int finishing_warps = 4;

 public:
  struct Memory {
    A a[Stages];
    CodeStage codes[CodeStages];
    StagedTile<Product, Rows, columns, 1> staged;
    Mbarrier filled[Stages];
    Mbarrier emptied[Stages];
    Mbarrier codes_filled[CodeStages];
    Mbarrier codes_emptied[CodeStages];
    Mbarrier is_staged;
    Mbarrier is_drained;
  };

  /// It may run before the kernel ahead has ended.
  static FERRULE_FUNCTION void start(Context context, Memory& memory, const TensorMaps& maps) {
    if (context.thread_index().x == 0) {
      prefetch_map(maps.a);
      if (Aligned) prefetch_map(maps.b);
      for (int stage = 0; stage < Stages; ++stage) {
        memory.filled[stage].start(MapsA ? 1 : 1 + row_threads);
        memory.emptied[stage].start(multiplying_warps);
      }
      for (int stage = 0; stage < CodeStages; ++stage) {
        memory.codes_filled[stage].start(Aligned ? 2 : warp_size + 1);
        memory.codes_emptied[stage].start(multiplying_warps);
      }
      memory.is_staged.start(multiplying_warps);
      memory.is_drained.start(finishing_warps);
    }
    publish_barriers<1>(context);
  }

  template <typename SourceA, typename SourceB, typename Epilogue, typename Tiles>
  static FERRULE_FUNCTION void run(Context context, Memory& memory, const TensorMaps& maps,
                                   SourceA a, SourceB b, Epilogue epilogue, Tiles tiles,
                                   const TileParameters& sizes) {
    constexpr bool is_large = Rows > 128;
    const uint32 thread = context.thread_index().x;
    const int warpgroup = __shfl_sync(0xffffffff, thread / warpgroup_size, 0);
    if (warpgroup < 2) {
      if constexpr (is_large) take_registers<176>();
      // After a shuffle the assembler cannot read the thread's number again in each turn.
      Consumer consumer = {context, memory, __shfl_sync(0xffffffff, thread, thread)};
      for_each_tile<1>(context, tiles, [&](TilePlace tile) { consumer.template take<Rows>(tile); });
    } else if (warpgroup == 2) {
      if constexpr (is_large) give_up_registers<88>();
      finish_tiles<1, finishing_warps>(context, memory, epilogue, tiles, sizes,
                                       thread % warpgroup_size);
    } else {
      if constexpr (is_large) give_up_registers<72>();
      const int warp = __shfl_sync(0xffffffff, thread / warp_size % 4, 0);
      if (warp >= 2) {
        feed_codes(context, memory, maps.b, b, tiles, warp - 2, thread % warp_size);
      } else if (!MapsA || thread % row_threads == 0) {
        feed_rows(context, memory, maps.a, a, tiles, thread % row_threads);
      }
    }
  }

 private:
  template <typename Source, typename Tiles>
  static FERRULE_FUNCTION void feed_rows(Context context, Memory& memory, const TensorMap& map,
                                         Source a, Tiles tiles, uint32 thread) {
    RingPosition<Stages> ring;
    for_each_tile<1>(context, tiles, [&](TilePlace tile) {
      RowGatherer<A, row_threads> gatherer;
      if constexpr (!MapsA) gatherer.find_rows(a, tile, thread);
#pragma unroll 1
      for (int done = 0; done < int(tile.depth); done += wgmma_box, ring.advance()) {
        const int first = int(tile.first_depth) + done;
        Mbarrier& filled = memory.filled[ring.stage];
        memory.emptied[ring.stage].wait(ring.parity ^ 1);
        if constexpr (MapsA) {
          filled.arrive_expecting(sizeof(A));
          memory.a[ring.stage].template start_copy<1>(map, 0, 0, tile.row, first, filled);
        } else {
          gatherer.start(memory.a[ring.stage], map, a, tile, thread, first, int(tile.depth) - done,
                         filled);
        }
      }
    });
  }

  template <typename Tiles>
  static FERRULE_FUNCTION void feed_codes(Context context, Memory& memory, const TensorMap& map,
                                          CodeSource b, Tiles tiles, int warp, uint32 lane) {
    RingPosition<CodeStages> ring;
    int turn = 0;
    for_each_tile<1>(context, tiles, [&](TilePlace tile) {
#pragma unroll 1
      for (int done = 0; done < int(tile.depth); done += code_depth, ring.advance(), turn ^= 1) {
        if (turn != warp) continue;
        const int first = int(tile.first_depth) + done;
        const int size = min(int(tile.depth) - done, code_depth);
        const int line = Across ? first : int(tile.column);
        const int position = Across ? int(tile.column) : first;
        const CodeWindow window = {tile.b + uint64(uint32(line)) * uint32(b.lead) + position,
                                   Across ? size : tile.columns, Across ? tile.columns : size};
        Codes& block = memory.codes[ring.stage];
        Mbarrier& filled = memory.codes_filled[ring.stage];
        CodeLoader<Codes, Aligned, warp_size> loader;
        loader.fetch_factors(b, window, lane);
        memory.codes_emptied[ring.stage].wait(ring.parity ^ 1);
        if constexpr (!Aligned) {
          loader.start_codes(block, b, window, lane);
          filled.arrive_after_copies();
        } else if (lane == 0) {
          filled.arrive_expecting(sizeof(block.words));
          start_box_copy<1>(block.words, map, position / 16 * bits, line, MapsA ? 0 : tile.row_tile,
                            filled);
        }
        loader.commit_factors(block, b, window, lane);
        arrive_as_warp(context, filled);
      }
    });
  }

  /// A thread of the two warpgroups that multiply.
  struct Consumer {
    Context context;
    Memory& memory;
    uint32 thread;
    RingPosition<Stages> ring;
    RingPosition<CodeStages> code_ring;
    uint32 parity = 0;

    template <int Width>
    FERRULE_FUNCTION void take(TilePlace tile) {
      if constexpr (Width > FewestRows) {
        if (tile.rows <= Width - 32) return take<Width - 32>(tile);
      }
      constexpr int panels = Width > wgmma_width ? 2 : 1;
      float sums[panels][Width / panels / 2] = {};
      multiply(sums, int(tile.depth));
      memory.is_drained.wait(parity ^= 1);
#pragma unroll
      for (int i = 0; i < panels; ++i) stage(sums[i], i * (Width / panels));
      arrive_as_warp(context, memory.is_staged);
    }

    /// Of the warp's 16.
    FERRULE_FUNCTION uint32 first_column() const { return thread / warp_size * 16; }

    /// One warpgroup decodes while the other multiplies.
    template <int Panels, int Count>
    FERRULE_FUNCTION void multiply(float (&sums)[Panels][Count], int depth) {
      constexpr int steps = wgmma_box / 16;
      int done = 0;
#pragma unroll 1
      do {
        const uint32 within = uint32(done) % code_depth;
        if (within == 0) memory.codes_filled[code_ring.stage].wait(code_ring.parity);
        Fragment weights[steps];
        decode(weights, memory.codes[code_ring.stage], within);
        memory.filled[ring.stage].wait(ring.parity);
        const A& rows = memory.a[ring.stage];
        begin_wgmmas();
#pragma unroll
        for (int i = 0; i < steps * Panels; ++i) {
          const uint64 panel = i % Panels * 2 * Count * wgmma_box * sizeof(T) / 16;
          Wgmma::run(sums[i % Panels], weights[i / Panels], rows.descriptor(0, i / Panels) + panel,
                     1);
        }
        commit_wgmmas();
        done += wgmma_box;
        if (within + wgmma_box == code_depth || done >= depth) {
          arrive_as_warp(context, memory.codes_emptied[code_ring.stage]);
          code_ring.advance();
        }
        await_wgmmas(sums);
        if (thread % warp_size == 0) memory.emptied[ring.stage].arrive();
        ring.advance();
      } while (done < depth);
    }

    FERRULE_FUNCTION void decode(Fragment (&weights)[wgmma_box / 16], const Codes& codes,
                                 uint32 within) const {
      constexpr int shared_by = Format::group_size < wgmma_box ? Format::group_size : wgmma_box;
      const uint32 line = first_column() + thread % warp_size / 4;
      uint32 words[2][bits];
#pragma unroll
      for (int step = 0; step < wgmma_box / 16; ++step) {
        if constexpr (Across) {
          weights[step] = fragment_across(codes, step);
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32 own = line + i % 2 * 8;
            if (step % 2 == 0 && i < 2) codes.read(words[i], own, (within / 32 + step / 2) * bits);
            weights[step].blocks[i] = Format::neighbours(
                words[i % 2], step % 2 * 2 + i / 2, thread % 4,
                codes.factors_at(own, within + 16 * step / shared_by * shared_by));
          }
        }
      }
    }

    /// The lane's two rows of the fragment are neighbouring columns of the product.
    FERRULE_FUNCTION Fragment fragment_across(const Codes& codes, int step) const {
      const uint32 column = first_column() + thread % warp_size / 4 * 2;
      const auto codes_in = [&](uint32 line) -> uint32 {
        const uint32 bit = column * bits;
        const uint32* const words = codes.words[line];
        if (bits == 4) return reinterpret_cast<const uint8*>(words)[bit / 8];
        if (bits == 8) return reinterpret_cast<const uint16*>(words)[bit / 16];
        return __funnelshift_r(words[bit / 32], bits == 2 ? 0 : words[bit / 32 + 1], bit);
      };
      Fragment weights;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32 line = 16 * step + 8 * half + thread % 4 * 2;
        const uint32 both = __byte_perm(codes_in(line), codes_in(line + 1), 0x5410);
        const auto factors =
            load_shared<2, true>(&codes.factors[column / Format::group_size][line], 1);
        const uint32 times = __byte_perm(factors.lanes[0], factors.lanes[1], 0x5410);
        const uint32 plus = __byte_perm(factors.lanes[0], factors.lanes[1], 0x7632);
        constexpr int next = bits <= 4 ? bits : 0;
        weights.blocks[2 * half] = Format::weights(both, 0, 0, times, plus);
        weights.blocks[2 * half + 1] =
            Format::weights(both >> (bits - next), next, next, times, plus);
      }
      return weights;
    }

    /// The sums have a column of the tile in each of their rows.
    template <int Count>
    FERRULE_FUNCTION void stage(const float (&sums)[Count], int first_row) const {
      const uint32 column = first_column();
      auto* const rows = memory.staged.elements[0] + first_row;
      const uint32 lane = thread % warp_size;
      if constexpr (Across) {
#pragma unroll
        for (int i = 0; i < Count / 2; ++i) {
          const Vector<float, 2> pair = {{sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]}};
          store_shared(&rows[i / 2 * 8 + lane % 4 * 2 + i % 2][column + lane / 4 * 2],
                       narrow<Product>(pair));
        }
      } else if constexpr (is_half<Product>) {
#pragma unroll
        for (int j = 0; j < Count / 8; ++j) {
          Fragment fragment;
#pragma unroll
          for (int i = 0; i < 4; ++i)
            fragment.blocks[i] = Pair<T>::make(sums[8 * j + 2 * i], sums[8 * j + 2 * i + 1]);
          store_transposed_fragment(&rows[16 * j + lane / 16 * 8 + lane % 8][column + (lane & 8)],
                                    fragment);
        }
      } else {
#pragma unroll
        for (int i = 0; i < Count; ++i)
          rows[i / 4 * 8 + lane % 4 * 2 + i % 2][column + (i & 2) * 4 + lane / 4] = sums[i];
      }
    }
  };
};

}  // namespace ferrule::shader
