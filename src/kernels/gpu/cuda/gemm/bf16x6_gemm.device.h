// What `TiledGemm` needs to multiply float32 on the tensor cores of sm_90a, at full precision.
//
// Note [Six products]
// A float32 is exactly the sum of three bfloat16: its high, middle and low term. Of the nine
// products of two such sums, three are below the rounding of a float32 product, and the tensor
// cores do the other six in a third of the time of plain arithmetic. They truncate as they add, so
// each block of the depth is summed apart, from its least products to its greatest, and plain
// arithmetic adds up the blocks. Only numbers under 2^-110 lose bits, as their low terms underflow.
//
// An infinity times a term that is zero would be NaN. So an infinity is a low term, which meets
// only high terms, and its own high term is its sign.
#pragma once

#include "ferrule/gpu/wgmma_gemm.h"

namespace ferrule::shader {

enum Term : int { high, middle, low, term_count };

/// A `SwizzledBlock` for each term.
template <bool AlongDepth, int Side>
struct TermBlocks {
  using Element = SwizzledBlock<BFloat16, AlongDepth, Side>;
  enum : int { size = term_count };

  static FERRULE_FUNCTION void put(Element* blocks, int line, int position,
                                   Vector<float, 4> chunk) {
    Vector<BFloat16, 4> terms[term_count];
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      float highs[2];
      Vector<float, 2> rest;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float x = chunk.lanes[i + j];
        const float finite = isinf(x) ? copysignf(1.0F, x) : x;
        // Rounding could overflow.
        highs[j] = __uint_as_float(__float_as_uint(finite) & 0xffff0000);
        rest.lanes[j] = finite - highs[j];
      }
      terms[high].pairs[i / 2] =
          __byte_perm(__float_as_uint(highs[0]), __float_as_uint(highs[1]), 0x7632);
      const Vector<BFloat16, 2> middles = narrow<BFloat16>(rest);
      terms[middle].pairs[i / 2] = middles.pairs[0];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float x = chunk.lanes[i + j];
        rest.lanes[j] = isinf(x) ? x : rest.lanes[j] - middles.wide(j);
      }
      terms[low].pairs[i / 2] = narrow<BFloat16>(rest).pairs[0];
    }
#pragma unroll
    for (int term = 0; term < term_count; ++term)
      store_shared(Element::chunk_at(blocks[term].elements, line, position), terms[term]);
  }
};

/// Each of the two warpgroups has 64 rows. With two stages, one multiplies while the other fills
/// the next blocks. With one, two threadgroups fit on a compute unit, and take such turns.
template <typename Wgmma, int Columns, int Depth, int Stages>
struct Bf16x6Core {
  enum : int { rows = 2 * wgmma_box, columns = Columns, depth = Depth, stages = Stages };
  template <bool AlongDepth, int Side>
  using Block = TermBlocks<AlongDepth, Side>;
  using Staged = StagedTile<float, rows, Columns, 1>;

  float sums[Columns / 2];

  static FERRULE_FUNCTION bool refills_first(int thread_number) {
    return Stages == 2 && warpgroup_of(thread_number) != 0;
  }
  static FERRULE_FUNCTION void publish() { publish_to_tensor_cores(); }

  template <typename A, typename B>
  FERRULE_FUNCTION void multiply(int thread_number, const typename A::Element* a,
                                 const typename B::Element* b) {
    constexpr Term of_a[] = {low, high, middle, middle, high, high};
    constexpr Term of_b[] = {high, low, middle, high, middle, high};
    constexpr int steps = depth / 16;
    const int strip = warpgroup_of(thread_number);
    float block[1][Columns / 2];
    begin_wgmmas();
#pragma unroll
    for (int i = 0; i < 6 * steps; ++i) {
      Wgmma::run(block[0], a[of_a[i / steps]].descriptor(strip, i % steps),
                 b[of_b[i / steps]].descriptor(0, i % steps), i != 0);
    }
    finish_wgmmas(block);
#pragma unroll
    for (int i = 0; i < Columns / 2; ++i)
      sums[i] = is_shallow ? block[0][i] : sums[i] + block[0][i];
  }

  FERRULE_FUNCTION void stage(int thread_number, Staged& staged) const {
    const int lane = thread_number % warp_size;
    const int row = thread_number / warp_size * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < Columns / 2; i += 2) {
      store_shared(&staged.elements[0][row + i % 4 * 4][i / 4 * 8 + lane % 4 * 2],
                   Vector<float, 2>{{sums[i], sums[i + 1]}});
    }
  }

 private:
  /// It is given only one block, as its registers could not hold two sets of sums.
  static constexpr bool is_shallow = Stages == 1 && Columns > wgmma_box;

  /// So that the compiler knows it to be the same throughout a warp.
  static FERRULE_FUNCTION int warpgroup_of(int thread_number) {
    return __shfl_sync(0xffffffff, thread_number / warpgroup_size, 0);
  }
};

}  // namespace ferrule::shader
