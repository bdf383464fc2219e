// Products of one or two vectors with affine codes of 4 bits, on the tensor cores.
//
// At that width a decoder waits for arithmetic, not memory. Here a pair of codes becomes a pair of
// 16-bit floats in two instructions, with an offset and with no scale. As in packed_batch.h four
// lanes each take a unit of a row, but each unit has a column of the product to itself, so that its
// scale can be applied afterwards.
#pragma once

#include "ferrule/gpu/packed_batch.h"

namespace ferrule::shader {

template <typename T, int GroupSize>
struct NibbleStretch {
  static constexpr int size = 128;
  /// The codes go into the lowest bits of this number, and of its pair's bits.
  static constexpr float offset = is_same<T, Float16> ? 1024 : 128;
  static constexpr uint32 offsets = is_same<T, Float16> ? 0x64006400 : 0x43004300;
  static constexpr uint32 ones = is_same<T, Float16> ? 0x3c003c00 : 0x3f803f80;
  /// For the two units whose sums the lane is given.
  static constexpr int groups = GroupSize == 32 ? 2 : 1;

  // For two rows, 8 apart.
  Vector<uint32, 4> words[2];
  T scales[2][groups];
  T biases[2][groups];

  /// The pointers lead to the start of row `r`.
  FERRULE_FUNCTION void load(int r, const uint32* codes, const T* all_scales, const T* all_biases,
                             uint32 first, uint32 length, uint32 lane) {
    if (first + lane % 4 * 32 < length)
      words[r] =
          load_once(reinterpret_cast<const Vector<uint32, 4>*>(codes + first / 8 + lane % 4 * 4));
#pragma unroll
    for (int g = 0; g < groups; ++g) {
      const uint32 at = first + lane % 2 * 64 + 32 * g;
      if (at >= length) continue;
      scales[r][g] = all_scales[at / GroupSize];
      biases[r][g] = all_biases[at / GroupSize];
    }
  }

  /// `x` is the lane's unit of its vector, or null if its column belongs to another.
  FERRULE_FUNCTION void add_to(float (&totals)[2], const T* x) const {
    float products[4] = {};
    float plain[4] = {};
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      Vector<T, 8> given = {};
      if (x != nullptr) given = load_vector<8>(x + 8 * w);
      // Code i of a word pairs with code i + 4.
      Fragment values;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values.blocks[i] =
            __byte_perm(given.pairs[i / 2], given.pairs[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632);
#pragma unroll
      for (int first = 0; first < 4; first += 2) {
        Fragment codes;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          codes.blocks[i] =
              merge_bits(words[i % 2].lanes[w] >> 4 * (first + i / 2), 0x000f000f, offsets);
        multiply_add<T>(products, codes, values, first);
        multiply_add<T>(plain, {{ones, ones, ones, ones}}, values, first);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scaled =
          widen(scales[i / 2][i % groups]) * math::fma(plain[i], -offset, products[i]);
      totals[i / 2] += math::fma(widen(biases[i / 2][i % groups]), plain[i], scaled);
    }
  }
};

template <typename T, int GroupSize>
FERRULE_FUNCTION void packed_nibbles(Context context, PackedBatchSums<1>& memory, const T* x,
                                     const uint32* codes, const uint8* scales, const uint8* biases,
                                     const uint32* left_indices, const uint32* right_indices,
                                     T* out, const PackedMatvecParameters& sizes) {
  using Stretch = NibbleStretch<T, GroupSize>;
  constexpr int in_flight = 4;
  constexpr int step = packed_batch_warps * Stretch::size;
  const PackedBlock block(context, left_indices, right_indices, sizes);
  const uint32 lane = context.thread_index().x;
  const uint32 warp = context.thread_index().y;
  const uint32 length = sizes.k;
  const bool has_column = lane / 4 % 4 == lane % 4 && lane / 16 < sizes.m;
  x += (block.left * sizes.m + lane / 16) * length + lane % 4 * 32;
  uint64 starts[2];
#pragma unroll
  for (int r = 0; r < 2; ++r)
    starts[r] =
        (block.right * sizes.n + min(block.column_block * 16 + lane / 4 + 8 * r, sizes.n - 1)) *
        length;

  float totals[2] = {};
#pragma unroll 1
  for (uint32 first = warp * Stretch::size; first < length; first += in_flight * step) {
    Stretch stretches[in_flight] = {};
#pragma unroll
    for (int i = 0; i < 2 * in_flight; ++i) {
      const uint64 start = starts[i % 2];
      stretches[i / 2].load(i % 2, codes + start / 8,
                            reinterpret_cast<const T*>(scales) + start / GroupSize,
                            reinterpret_cast<const T*>(biases) + start / GroupSize,
                            first + i / 2 * step, length, lane);
    }
#pragma unroll
    for (int s = 0; s < in_flight; ++s) {
      const uint32 at = first + s * step;
      if (at < length)
        stretches[s].add_to(totals, has_column && at + lane % 4 * 32 < length ? x + at : nullptr);
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    totals[r] += context.shuffle_xor(totals[r], 1);
    if (lane % 2 == 0) memory.of[warp][lane % 4 / 2][lane / 4 + 8 * r] = totals[r];
  }
  memory.add_up(context, 2, block, out, sizes);
}

}  // namespace ferrule::shader
