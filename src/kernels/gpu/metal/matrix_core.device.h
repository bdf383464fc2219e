// What `TiledGemm` needs to multiply on the SIMD groups' matrix instructions. tiled_gemm.device.h
// includes it.
#pragma once

#include <metal_simdgroup_matrix>

namespace ferrule::shader {

/// It has the blocks and the slices of `FmaCore`. A SIMD group has 16 by 32 sums.
template <int Rows, int Columns, int Depth>
struct MatrixCore : InStep {
  using Plain = FmaCore<float, Rows, Columns, Depth, 1, 1>;
  using Staged = typename Plain::Staged;
  template <bool AlongDepth, int Side>
  using Block = FmaBlock<float, AlongDepth, Side, Depth>;
  enum : int { rows = Rows, columns = Columns, depth = Depth, slices = Plain::slices };
  enum : int { down = 2, across = 4, height = Rows / (8 * down), width = Columns / (8 * across) };

  /// A threadgroup has 32 KiB.
  enum : int { stages = 2 * sizeof(float) * Depth * (Rows + Columns + 8) <= 32768 ? 2 : 1 };

  metal::simdgroup_float8x8 sums[down * across];

  FERRULE_FUNCTION MatrixCore() {
#pragma unroll
    for (int i = 0; i < down * across; ++i)
      sums[i] = metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0F);
  }

  template <typename A, typename B>
  FERRULE_FUNCTION void multiply(int thread_number, threadgroup const float* a,
                                 threadgroup const float* b) thread {
    const int part = thread_number / warp_size;
#pragma unroll
    for (int step = 0; step < Depth; step += 8 * slices) {
      const int k = step + part / (height * width) * 8;
      metal::simdgroup_float8x8 left[down];
#pragma unroll
      for (int i = 0; i < down; ++i)
        metal::simdgroup_load(left[i], a + k * A::lead + top(part, i), A::lead, ulong2(0), true);
#pragma unroll
      for (int j = 0; j < across; ++j) {
        metal::simdgroup_float8x8 right;
        metal::simdgroup_load(right, b + k * B::lead + first_column(part, j), B::lead);
#pragma unroll
        for (int i = 0; i < down; ++i)
          metal::simdgroup_multiply_accumulate(sums[i * across + j], left[i], right,
                                               sums[i * across + j]);
      }
    }
  }

  FERRULE_FUNCTION void stage(int thread_number, threadgroup Staged& staged) const {
    const int part = thread_number / warp_size;
#pragma unroll
    for (int i = 0; i < down * across; ++i) {
      metal::simdgroup_store(sums[i],
                             &staged.elements[part / (height * width)][top(part, i / across)]
                                             [first_column(part, i % across)],
                             Staged::lead);
    }
  }

 private:
  static FERRULE_FUNCTION int top(int part, int i) {
    return (part / width % height * down + i) * 8;
  }
  static FERRULE_FUNCTION int first_column(int part, int j) {
    return (part % width * across + j) * 8;
  }
};

}  // namespace ferrule::shader
