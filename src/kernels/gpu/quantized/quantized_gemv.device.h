// GEMV for a few vectors, with matrices that are quantized, or gathered by indices, or both.
//
// A team takes four rows of the weights, so that what it loads of the vectors serves them all. Each
// member takes a unit of each row at a time.
#pragma once

#include "ferrule/gpu/matrix_programs.h"
#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/team.h"

namespace ferrule::shader {

FERRULE_CONSTANT constexpr int quantized_team_rows = 4;

/// The value of a float with a sign bit and no infinities. Higher bits are ignored.
template <int ExponentBits, int FractionBits>
FERRULE_FUNCTION float small_float(uint32 code) {
  constexpr int sign = ExponentBits + FractionBits;
  constexpr float rebias = ExponentBits == 2 ? 16384.0F : 256.0F;
  // As a float16, whose subnormals are the same but for the bias.
  const uint32 bits = (code & ((1U << sign) - 1)) << (10 - FractionBits) | (code >> sign & 1) << 15;
  return Pair<Float16>::first(bits) * rebias;
}

/// Of a group of small floats: an e4m3 for 16 of them, and otherwise a power of two.
template <int GroupSize>
FERRULE_FUNCTION float coded_scale(uint32 code) {
  if (GroupSize != 16) return bit_cast<float>(code == 0 ? 1U << 22 : code << 23);
  return (code & 0x7f) == 0x7f ? bit_cast<float>(0x7fc00000U) : small_float<4, 3>(code);
}

/// 32 codes. A `value` is cheaper than a `weight`, and `weigh` makes up for it in a sum. Unless
/// rows are `Aligned`, one with groups of 16 may end in half a unit, whose other half is zeros.
template <typename T, bool Affine, int Bits, int GroupSize, bool Aligned>
struct QuantizedUnit {
  enum : int { size = 32, span = GroupSize < 32 ? GroupSize : 32 };
  using Scale = typename Choice<Affine, T, uint8>::Type;

  uint32 words[Bits];
  Scale scales[size / span];
  Scale bias;

  FERRULE_FUNCTION void load(FERRULE_DEVICE const uint32* codes,
                             FERRULE_DEVICE const uint8* all_scales,
                             FERRULE_DEVICE const uint8* biases, int64 first, int count) {
    constexpr int lanes = !Aligned ? 1 : Bits % 4 == 0 ? 4 : Bits % 2 == 0 ? 2 : 1;
    const bool is_whole = Aligned || span == size || count >= size;
    codes += uint64(first) / span * (span * Bits / 32);
#pragma unroll
    for (int w = 0; w < Bits; w += lanes) {
      Vector<uint32, lanes> loaded = {};
      if (is_whole || w < Bits / 2) loaded = load_vector<lanes>(codes + w);
#pragma unroll
      for (int i = 0; i < lanes; ++i) words[w + i] = loaded.lanes[i];
    }
    const uint64 group = uint64(first) / GroupSize;
#pragma unroll
    for (int s = 0; s < size / span; ++s)
      scales[s] = reinterpret_cast<FERRULE_DEVICE const Scale*>(all_scales)[group + is_whole * s];
    if constexpr (Affine) bias = reinterpret_cast<FERRULE_DEVICE const Scale*>(biases)[group];
  }

  FERRULE_FUNCTION float value(int i) const {
    // An affine code goes to the top of the fraction of 1.0, as converting an integer is slow.
    constexpr int to = Affine ? 23 - Bits : 0;
    const int word = i * Bits / 32;
    const int from = i * Bits % 32;
    uint32 moved = from >= to ? words[word] >> (from - to) : words[word] << (to - from);
    if (from + Bits > 32) moved |= words[(word + 1) % Bits] << (32 - from + to);
    if constexpr (Affine) {
      return bit_cast<float>(merge_bits(moved, ((1U << Bits) - 1) << to, 0x3f800000));
    } else {
      return Bits == 4 ? small_float<2, 1>(moved) : small_float<4, 3>(moved);
    }
  }

  FERRULE_FUNCTION float weight(int i) const {
    if constexpr (Affine) {
      const float scale = widen(scales[0]) * float(1 << Bits);
      return math::fma(value(i), scale, widen(bias) - scale);
    } else {
      return weigh(i / span, value(i), 0);
    }
  }

  /// From the sums over span `s` of the values times the vector, and of the vector alone.
  FERRULE_FUNCTION float weigh(int s, float products, float plain) const {
    if constexpr (Affine) {
      return math::fma(widen(scales[s]) * float(1 << Bits), products - plain, widen(bias) * plain);
    } else {
      return coded_scale<GroupSize>(scales[s]) * products;
    }
  }
};

template <typename T, bool Aligned>
struct PlainUnit {
  enum : int { size = 8, span = 8 };

  Vector<T, size> values;

  FERRULE_FUNCTION void load(FERRULE_DEVICE const uint32* codes, FERRULE_DEVICE const uint8*,
                             FERRULE_DEVICE const uint8*, int64 first, int count) {
    FERRULE_DEVICE const T* weights = reinterpret_cast<FERRULE_DEVICE const T*>(codes) + first;
    values = Aligned ? load_vector<size>(weights) : load_lanes<size>(weights, 0, 1, count);
  }
  FERRULE_FUNCTION float value(int i) const { return values.wide(i); }
  FERRULE_FUNCTION float weigh(int, float products, float) const { return products; }
};

/// What a threadgroup multiplies.
struct QuantizedBlock {
  int column_block;
  int vector_block;
  int64 pair;
  int64 left;
  int64 right;

  /// Where there is one pair, and one block of vectors.
  FERRULE_FUNCTION explicit QuantizedBlock(int column)
      : column_block(column), vector_block(0), pair(0), left(0), right(0) {}

  FERRULE_FUNCTION QuantizedBlock(Context context, FERRULE_DEVICE const uint32* left_indices,
                                  FERRULE_DEVICE const uint32* right_indices,
                                  FERRULE_CONSTANT QuantizedGemvParameters& sizes)
      : column_block(context.group_index().x % uint32(sizes.column_blocks)),
        vector_block(context.group_index().x / uint32(sizes.column_blocks) %
                     uint32(sizes.vector_blocks)),
        pair(context.group_index().x / uint32(sizes.column_blocks) / uint32(sizes.vector_blocks)),
        left(sizes.has_indices ? smaller<int64>(left_indices[pair], sizes.lefts - 1) : 0),
        right(sizes.has_indices ? smaller<int64>(right_indices[pair], sizes.rights - 1) : 0) {}
};

template <typename T, typename Unit, int Count, bool Aligned, typename Shared, typename Result>
FERRULE_FUNCTION void quantized_gemv(Context context, FERRULE_SHARED Shared& memory,
                                     FERRULE_DEVICE const T* x, FERRULE_DEVICE const uint32* codes,
                                     FERRULE_DEVICE const uint8* scales,
                                     FERRULE_DEVICE const uint8* biases,
                                     FERRULE_DEVICE const uint32* left_indices,
                                     FERRULE_DEVICE const uint32* right_indices, Result result,
                                     FERRULE_CONSTANT QuantizedGemvParameters& sizes) {
  constexpr int rows = quantized_team_rows;
  const Team<Along::X> team = {context};
  const QuantizedBlock block(context, left_indices, right_indices, sizes);
  const int first_row = (block.column_block * team.count() + team.index()) * rows;
  const int first_vector = block.vector_block * Count;

  // Past the end, a team repeats the last row or vector, which is cheaper than a test in the loop.
  int64 starts[rows];
#pragma unroll
  for (int r = 0; r < rows; ++r)
    starts[r] = (block.right * sizes.n + smaller(first_row + r, sizes.n - 1)) * sizes.k;
  Vector<float, rows* Count> totals = {};
  Unit next[rows] = {};
  const int step = team.size() * Unit::size;
  // The first round only loads. Each later one loads for the next before it multiplies.
#pragma unroll 1
  for (int at = team.member() * Unit::size - step; at < sizes.k; at += step) {
    Unit units[rows];
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      units[r] = next[r];
      if (at + step < sizes.k)
        next[r].load(codes, scales, biases, starts[r] + at + step, sizes.k - at - step);
    }
    if (at < 0) continue;
#pragma unroll
    for (int s = 0; s < Unit::size / Unit::span; ++s) {
      float products[rows][Count] = {};
      float plain[Count] = {};
#pragma unroll
      for (int chunk = s * Unit::span; chunk < (s + 1) * Unit::span; chunk += 8) {
        Vector<T, 8> values[Count];
#pragma unroll
        for (int v = 0; v < Count; ++v) {
          FERRULE_DEVICE const T* from =
              x + (block.left * sizes.m + smaller(first_vector + v, sizes.m - 1)) * sizes.k + at +
              chunk;
          values[v] =
              Aligned ? load_vector<8>(from) : load_lanes<8>(from, 0, 1, sizes.k - at - chunk);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) {
#pragma unroll
          for (int v = 0; v < Count; ++v) {
            plain[v] += values[v].wide(i);
#pragma unroll
            for (int r = 0; r < rows; ++r)
              products[r][v] =
                  math::fma(units[r].value(chunk + i), values[v].wide(i), products[r][v]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < rows * Count; ++i)
        totals.lanes[i] += units[i % rows].weigh(s, products[i % rows][i / rows], plain[i / rows]);
    }
  }
  totals = team.template combine<op::Add>(totals, memory);
#pragma unroll 1
  for (int i = team.member(); i < rows * Count; i += team.size()) {
    const int vector = first_vector + i / rows;
    if (vector < sizes.m && first_row + i % rows < sizes.n)
      result.put(context, block.pair * sizes.m + vector, first_row + i % rows, lane_of(totals, i));
  }
}

}  // namespace ferrule::shader
