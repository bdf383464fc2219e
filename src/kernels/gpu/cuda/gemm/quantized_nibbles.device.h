// GEMV of one or two vectors with affine codes of 4 bits, on the tensor cores.
//
// At that width a decoder waits for arithmetic, not memory. Here a pair of codes becomes a pair of
// 16-bit floats in two instructions, with an offset and with no scale. A threadgroup takes 16 rows,
// and a warp a *span* of them at a time: 8 groups of codes. Each group has a column of the product
// to itself, so that its scale can be applied afterwards. As in quantized_batch.h four lanes each
// take a unit of 32 codes, which makes a *stretch*.
#pragma once

#include "ferrule/gpu/code_blocks.h"

namespace ferrule::shader {

constexpr int most_nibble_warps = 8;

struct NibbleSums {
  float of[most_nibble_warps][2][16];

  /// Puts the totals over the warps.
  template <typename Result>
  FERRULE_FUNCTION void add_up(Context context, int vectors, const QuantizedBlock& block,
                               Result result, const QuantizedGemvParameters& sizes) const {
    context.barrier();
    const int vector = context.thread_index().x / 16;
    const int own = context.thread_index().x % 16;
    const int row = block.column_block * 16 + own;
    if (context.thread_index().y != 0 || vector >= vectors || row >= sizes.n) return;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < most_nibble_warps; ++warp)
      total += warp < context.group_size().y ? of[warp][vector][own] : 0;
    result.put(context, block.pair * vectors + vector, row, total);
  }
};

template <typename T, int GroupSize>
struct NibbleSpan {
  /// Of a column. A longer group takes several.
  static constexpr int units = GroupSize == 32 ? 1 : 2;
  static constexpr int stretches = 2 * units;
  static constexpr int size = 128 * stretches;
  /// The codes go into the lowest bits of this number, and of its pair's bits.
  static constexpr float offset = is_same<T, Float16> ? 1024 : 128;
  static constexpr uint32 offsets = is_same<T, Float16> ? 0x64006400 : 0x43004300;
  static constexpr uint32 ones = is_same<T, Float16> ? 0x3c003c00 : 0x3f803f80;

  // For two rows, 8 apart, and the two columns whose sums the lane is given.
  Vector<uint32, 4> words[stretches][2];
  T scales[2][2];
  T biases[2][2];

  // These take pointers to the start of the span in row `r`, which has `rest` codes from there on.

  FERRULE_FUNCTION void load_codes(int r, const uint32* codes, int rest, uint32 lane) {
    const auto* own = reinterpret_cast<const Vector<uint32, 4>*>(codes) + lane % 4;
#pragma unroll
    for (int s = 0; s < stretches; ++s) {
      if (128 * s < rest - int(lane % 4 * 32)) words[s][r] = load_once(own + 4 * s);
    }
  }

  FERRULE_FUNCTION void load_scales(int r, const T* all_scales, const T* all_biases, int rest,
                                    uint32 lane) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const uint32 at = (lane % 4 * 2 + c) * units * 32;
      scales[r][c] = int(at) < rest ? all_scales[at / GroupSize] : T{};
      biases[r][c] = int(at) < rest ? all_biases[at / GroupSize] : T{};
    }
  }

  /// The lane's unit of its column's group, if it has one, in the order that the codes come in:
  /// code i of a word pairs with code i + 4.
  static FERRULE_FUNCTION void load_values(Fragment (&values)[4], const T* x, uint32 rest,
                                           uint32 lane) {
    const uint32 unit = lane / 4 * units / 4 * 4 + lane % 4;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      Vector<T, 8> given = {};
      if (unit / units == lane / 4 && 32 * unit < rest)
        given = load_vector<8>(x + 32 * unit + 8 * w);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[w].blocks[i] =
            __byte_perm(given.pairs[i / 2], given.pairs[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632);
    }
  }

  /// Every stretch meets every column, and the lane keeps the sums of the one that its own are in.
  template <int Vectors>
  FERRULE_FUNCTION void add_to(float (&totals)[Vectors][2], const Fragment (&values)[Vectors][4],
                               uint32 lane) const {
    float kept[Vectors][4];
#pragma unroll
    for (int s = 0; s < stretches; ++s) {
      float products[Vectors][4] = {};
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        Fragment codes;
#pragma unroll
        for (int i = 0; i < 4; ++i)
          codes.blocks[i] = merge_bits(
              words[s][i % 2].lanes[step / 2] >> 4 * (step % 2 * 2 + i / 2), 0x000f000f, offsets);
#pragma unroll
        for (int v = 0; v < Vectors; ++v)
          multiply_add<T>(products[v], codes, values[v][step / 2], step % 2 * 2);
      }
#pragma unroll
      for (int i = 0; i < 4 * Vectors; ++i) {
        if (s == 0 || s == lane % 4 * units / 2) kept[i / 4][i % 4] = products[i / 4][i % 4];
      }
    }
#pragma unroll
    for (int v = 0; v < Vectors; ++v) {
      float plain[4] = {};
#pragma unroll
      for (int step = 0; step < 8; ++step)
        multiply_add<T>(plain, {{ones, ones, ones, ones}}, values[v][step / 2], step % 2 * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scaled = widen(scales[i / 2][i % 2]) * math::fma(plain[i], -offset, kept[v][i]);
        totals[v][i / 2] += math::fma(widen(biases[i / 2][i % 2]), plain[i], scaled);
      }
    }
  }
};

/// A warp's way along the rows of its threadgroup. Its first codes may come while the kernels ahead
/// still run, which on an H100 gains more than asking for them to be cached does.
template <typename T, int GroupSize>
struct NibbleRows {
  using Span = NibbleSpan<T, GroupSize>;

  const uint32* codes;
  const T* scales;
  const T* biases;
  uint64 groups[2];  ///< Those before the span, in each of the lane's rows.
  int rest;
  Span span;

  FERRULE_FUNCTION NibbleRows(Context context, const uint32* all_codes, const uint8* all_scales,
                              const uint8* all_biases, const QuantizedGemvParameters& sizes)
      : codes(all_codes),
        scales(reinterpret_cast<const T*>(all_scales)),
        biases(reinterpret_cast<const T*>(all_biases)),
        rest(sizes.k - context.thread_index().y * Span::size) {
    if (sizes.loads_early) begin(context, 0, context.group_index().x, sizes);
  }

  FERRULE_FUNCTION void begin(Context context, int64 matrix, int column_block,
                              const QuantizedGemvParameters& sizes) {
    const int row = column_block * 16 + context.thread_index().x / 4;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      groups[r] =
          (matrix * sizes.n + min(row + 8 * r, sizes.n - 1)) * (uint32(sizes.k) / GroupSize) +
          context.thread_index().y * (Span::size / GroupSize);
    load_codes(context);
  }

  FERRULE_FUNCTION void load_codes(Context context) {
    span = {};
#pragma unroll
    for (int r = 0; r < 2; ++r)
      span.load_codes(r, codes + groups[r] * (GroupSize / 8), rest, context.thread_index().x);
  }

  FERRULE_FUNCTION void load_scales(Context context) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      span.load_scales(r, scales + groups[r], biases + groups[r], rest, context.thread_index().x);
  }

  FERRULE_FUNCTION void advance(uint32 count) {
    groups[0] += count / GroupSize;
    groups[1] += count / GroupSize;
    rest -= count;
  }
};

template <int Vectors, typename T, int GroupSize, typename Result>
FERRULE_FUNCTION void quantized_nibbles(Context context, NibbleSums& memory, const T* x,
                                        NibbleRows<T, GroupSize>& rows, const uint32* left_indices,
                                        const uint32* right_indices, Result result,
                                        const QuantizedGemvParameters& sizes) {
  using Span = NibbleSpan<T, GroupSize>;
  const uint32 lane = context.thread_index().x;
  const uint32 warp = context.thread_index().y;
  const uint32 length = sizes.k;
  const QuantizedBlock block = sizes.has_indices
                                   ? QuantizedBlock(context, left_indices, right_indices, sizes)
                                   : QuantizedBlock(context.group_index().x);
  x += block.left * Vectors * length;
  if (!sizes.loads_early) rows.begin(context, block.right, block.column_block, sizes);

  float totals[Vectors][2] = {};
  const auto take_span = [&] {
    Fragment values[Vectors][4];
#pragma unroll
    for (int v = 0; v < Vectors; ++v)
      Span::load_values(values[v], x + ((v + 1) * length - rows.rest), rows.rest, lane);
    rows.load_scales(context);
    rows.span.add_to(totals, values, lane);
    rows.advance(context.group_size().y * Span::size);
  };
  // With the first span in the loop too, the compiler would hold two at once.
  take_span();
#pragma unroll 1
  while (rows.rest > 0) {
    rows.load_codes(context);
    take_span();
  }
#pragma unroll
  for (int i = 0; i < 2 * Vectors; ++i) {
    float total = totals[i / 2][i % 2];
    total += context.shuffle_xor(total, 1);
    total += context.shuffle_xor(total, 2);
    if (lane % 4 == 0) memory.of[warp][i / 2][lane / 4 + i % 2 * 8] = total;
  }
  memory.add_up(context, Vectors, block, result, sizes);
}

}  // namespace ferrule::shader
