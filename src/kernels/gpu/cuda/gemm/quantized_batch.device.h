// The quantized matmul of a small batch, on the tensor cores.
//
// A threadgroup takes 16 rows of the weights, and its warps share out their length. Four lanes each
// take a unit of a row. That is not the order along k that the instruction has in mind, but the
// vectors are read in the same one.
#pragma once

#include "ferrule/gpu/quantized_gemv.h"
#include "ferrule/gpu/tensor_cores.h"

namespace ferrule::shader {

constexpr int quantized_batch_warps = 8;

/// For `Blocks` times 8 vectors.
template <int Blocks>
struct QuantizedBatchSums {
  float of[quantized_batch_warps][Blocks * 8][16 + 4];

  /// Puts the totals over the warps, for the first `vectors`.
  template <typename Result>
  FERRULE_FUNCTION void add_up(Context context, int vectors, const QuantizedBlock& block,
                               Result result, const QuantizedGemvParameters& sizes) const {
    const int warps = context.group_size().y;
    context.barrier();
    for (int i = 32 * context.thread_index().y + context.thread_index().x; i < vectors * 16;
         i += 32 * warps) {
      const int vector = block.vector_block * vectors + i / 16;
      const int row = block.column_block * 16 + i % 16;
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < quantized_batch_warps; ++warp)
        total += warp < warps ? of[warp][i / 16][i % 16] : 0;
      if (vector < sizes.m && row < sizes.n)
        result.put(context, block.pair * sizes.m + vector, row, total);
    }
  }
};

template <typename T, typename Unit, int Blocks, typename Result>
FERRULE_FUNCTION void quantized_batch(Context context, QuantizedBatchSums<Blocks>& memory,
                                      const T* x, const uint32* codes, const uint8* scales,
                                      const uint8* biases, const uint32* left_indices,
                                      const uint32* right_indices, Result result,
                                      const QuantizedGemvParameters& sizes) {
  constexpr int step = quantized_batch_warps * 4 * Unit::size;
  const QuantizedBlock block(context, left_indices, right_indices, sizes);
  const int lane = context.thread_index().x;
  const int warp = context.thread_index().y;
  const int first_row = block.column_block * 16;
  const int first_vector = block.vector_block * Blocks * 8;
  const int own = lane % 4 * Unit::size;

  float sums[Blocks][4] = {};
  Unit next[2] = {};
#pragma unroll 1
  for (int first = warp * 4 * Unit::size - step; first < sizes.k; first += step) {
    const Unit units[2] = {next[0], next[1]};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64 row = block.right * sizes.n + min(first_row + lane / 4 + 8 * r, sizes.n - 1);
      next[r] = {};
      if (first + step + own < sizes.k)
        next[r].load(codes, scales, biases, row * sizes.k + first + step + own, Unit::size);
    }
    if (first < 0) continue;
#pragma unroll
    for (int chunk = 0; chunk < Unit::size; chunk += 8) {
      Fragment weights[2];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        weights[i / 4].blocks[i % 4] = Pair<T>::make(units[i % 2].weight(chunk + i / 2 * 2),
                                                     units[i % 2].weight(chunk + i / 2 * 2 + 1));
#pragma unroll
      for (int b = 0; b < Blocks; ++b) {
        const int vector = first_vector + 8 * b + lane / 4;
        Fragment values = {};
        if (vector < sizes.m && first + own < sizes.k)
          values = bit_cast<Fragment>(
              load_vector<8>(x + (block.left * sizes.m + vector) * sizes.k + first + own + chunk));
        multiply_add<T>(sums[b], weights[0], values, 0);
        multiply_add<T>(sums[b], weights[1], values, 2);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 4 * Blocks; ++i)
    memory.of[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + (i & 2) * 4] = sums[i / 4][i % 4];
  memory.add_up(context, Blocks * 8, block, result, sizes);
}

}  // namespace ferrule::shader
