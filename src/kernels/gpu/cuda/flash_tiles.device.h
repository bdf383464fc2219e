// The two products of FlashAttention on the tensor cores, and the tiles that they read.
//
// A warp's results are in *strips* of 16 rows, as blocks of 8 columns: see tensor_cores.h.
#pragma once

#include "ferrule/gpu/scores.h"
#include "ferrule/gpu/tensor_cores.h"

namespace ferrule::shader {

constexpr int flash_threads = 128;

FERRULE_FUNCTION int flash_lane() { return threadIdx.x % warp_size; }

/// How many elements move at once.
template <typename T>
constexpr int piece = 16 / sizeof(T);

template <typename T, int Rows, int Columns>
struct FlashTile {
  /// The padding puts the rows of a block into different banks.
  static constexpr int pitch = Columns + piece<T>;

  alignas(16) T at[Rows][pitch];

  /// Starts to bring in `count` rows of `size`, with zeros around them. `row(i)` leads to one.
  template <typename Row>
  FERRULE_FUNCTION void fetch_pieces(const Row& row, int count, int size) {
    constexpr int pieces = Columns / piece<T>;
#pragma unroll
    for (int first = 0; first < Rows * pieces; first += flash_threads) {
      // Where a turn takes whole rows, a thread keeps its column.
      const bool is_even = flash_threads % pieces == 0;
      const int i =
          is_even ? first / pieces + threadIdx.x / pieces : (first + threadIdx.x) / pieces;
      const int column = (is_even ? threadIdx.x : first + threadIdx.x) % pieces * piece<T>;
      if (first + flash_threads <= Rows * pieces || i < Rows)
        start_copy(&at[i][column], row(i) + column, i < count && column < size);
    }
  }

  /// The same for rows that are not aligned, or whose elements are `step` apart.
  template <typename Row>
  FERRULE_FUNCTION void fetch_elements(const Row& row, int count, int size, int64 step = 1) {
    constexpr int turns = Rows * Columns / flash_threads;
    constexpr int batch = turns % 16 == 0 ? 16 : turns % 8 == 0 ? 8 : 2;
#pragma unroll 1
    for (int first = threadIdx.x; first < Rows * Columns; first += batch * flash_threads) {
      T values[batch];
#pragma unroll
      for (int j = 0; j < batch; ++j) {
        const uint32 own = first + j * flash_threads;
        const int i = own / Columns;
        const int column = own % Columns;
        values[j] = i < count && column < size ? row(i)[column * step] : T{};
      }
#pragma unroll
      for (int j = 0; j < batch; ++j) {
        const uint32 own = first + j * flash_threads;
        at[own / Columns][own % Columns] = values[j];
      }
    }
  }

  template <bool IsAligned, typename Row>
  FERRULE_FUNCTION void fetch(const Row& row, int count, int size) {
    if constexpr (IsAligned) {
      fetch_pieces(row, count, size);
    } else {
      fetch_elements(row, count, size);
    }
  }

  /// Keys or values, from `first` on and before `end`.
  template <typename Form>
  FERRULE_FUNCTION void fetch(const StoredRows<Form>& rows, int first, int end) {
    if constexpr (Form::bits == 0) {
      const T* const start = rows.data + first * rows.stride;
      fetch<Form::is_aligned>([&](int i) { return start + i * rows.stride; }, end - first,
                              rows.size);
    } else {
      constexpr int pieces = Columns / attention_lanes;
      constexpr int turns = (Rows * pieces + flash_threads - 1) / flash_threads;
      Vector<T, attention_lanes> values[turns];
#pragma unroll
      for (int j = 0; j < turns; ++j) {
        const uint32 own = j * flash_threads + threadIdx.x;
        const int key = first + own / pieces;
        values[j] =
            rows.load(key, own % pieces * attention_lanes, key < end && own / pieces < Rows);
      }
#pragma unroll
      for (int j = 0; j < turns; ++j) {
        const uint32 own = j * flash_threads + threadIdx.x;
        if (own / pieces < Rows)
          store_vector(&at[own / pieces][own % pieces * attention_lanes], values[j]);
      }
    }
  }

  /// The left operand of an MMA: 16 rows, and the two pieces of each from `column` on.
  FERRULE_FUNCTION Fragment left_operand(int first_row, int column) const {
    return load_fragment(&at[first_row + flash_lane() % 16][column + flash_lane() / 16 * piece<T>]);
  }
};

/// A float32 as the sum of two TF32 numbers.
struct SplitFloat {
  uint32 high;
  uint32 low;

  FERRULE_FUNCTION explicit SplitFloat(uint32 bits)
      : high((bits + 0x1000) & 0xffffe000),
        low(__float_as_uint(__uint_as_float(bits) - __uint_as_float(high))) {}
};

FERRULE_FUNCTION void multiply_add_tf32(float (&sums)[4], uint32 a0, uint32 a1, uint32 a2,
                                        uint32 a3, uint32 b0, uint32 b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

/// `multiply_add` for any float. A float32 takes three products, of a depth of 8.
template <typename T>
FERRULE_FUNCTION void add_block_product(float (&sums)[4], const Fragment& left,
                                        const Fragment& right, int first) {
  if constexpr (is_half<T>) {
    multiply_add<T>(sums, left, right, first);
  } else {
    const SplitFloat a0(left.blocks[0]), a1(left.blocks[1]), a2(left.blocks[2]), a3(left.blocks[3]);
    const SplitFloat b0(right.blocks[first]), b1(right.blocks[first + 1]);
    // The tensor cores truncate their sums, so a long one is kept outside them.
    float terms[4] = {};
    multiply_add_tf32(terms, a0.low, a1.low, a2.low, a3.low, b0.high, b1.high);
    multiply_add_tf32(terms, a0.high, a1.high, a2.high, a3.high, b0.low, b1.low);
    multiply_add_tf32(terms, a0.high, a1.high, a2.high, a3.high, b0.high, b1.high);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += terms[i];
  }
}

/// Adds each row of the warp's strips times each row of `right`. `left(strip, column)` gives an
/// operand.
template <int Strips, int Blocks, typename Left, typename T, int Rows, int Depth>
FERRULE_FUNCTION void add_products(float (&sums)[Strips][Blocks][4], const Left& left,
                                   const FlashTile<T, Rows, Depth>& right) {
  constexpr int step = 2 * piece<T>;
  constexpr int unrolled = !is_half<T> ? 2 : Depth <= 256 ? Depth / step : 4;
  const int lane = flash_lane();
#pragma unroll unrolled
  for (int column = 0; column < Depth; column += step) {
    Fragment own[Strips];
#pragma unroll
    for (int s = 0; s < Strips; ++s) own[s] = left(s, column);
#pragma unroll
    for (int b = 0; b < Blocks; b += 2) {
      const Fragment others = load_fragment(
          &right.at[8 * b + lane % 8 + lane / 16 * 8][column + lane / 8 % 2 * piece<T>]);
#pragma unroll
      for (int s = 0; s < Strips; ++s) {
        add_block_product<T>(sums[s][b], own[s], others, 0);
        add_block_product<T>(sums[s][b + 1], own[s], others, 2);
      }
    }
  }
}

/// Adds the rows of a tile, from column `first` on, times their weights.
template <int Strips, int Features, int Blocks, typename T, int Rows, int Columns>
FERRULE_FUNCTION void add_weighted_rows(float (&sums)[Strips][Features][4],
                                        const float (&weights)[Strips][Blocks][4],
                                        const FlashTile<T, Rows, Columns>& rows, int first) {
  const int lane = flash_lane();
#pragma unroll
  for (int b = 0; b < Blocks; b += is_half<T> ? 2 : 1) {
    Fragment own[Strips];
#pragma unroll
    for (int i = 0; i < 4 * Strips; ++i) {
      if constexpr (is_half<T>) {
        const float* pair = weights[i / 4][b + i % 4 / 2] + i % 2 * 2;
        own[i / 4].blocks[i % 4] = Pair<T>::make(pair[0], pair[1]);
      } else {
        // The even rows stand for the first half of the depth, and the odd ones for the second.
        own[i / 4].blocks[i % 4] = __float_as_uint(weights[i / 4][b][i % 2 * 2 + i % 4 / 2]);
      }
    }
#pragma unroll
    for (int f = 0; f < Features; f += 2) {
      Fragment others;
      if constexpr (is_half<T>) {
        others =
            load_transposed_fragment(&rows.at[8 * b + lane % 16][first + 8 * f + lane / 16 * 8]);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          others.blocks[i] = __float_as_uint(
              rows.at[8 * b + lane % 4 * 2 + i % 2][first + 8 * (f + i / 2) + lane / 4]);
        }
      }
#pragma unroll
      for (int s = 0; s < Strips; ++s) {
        add_block_product<T>(sums[s][f], own[s], others, 0);
        add_block_product<T>(sums[s][f + 1], own[s], others, 2);
      }
    }
  }
}

/// Stores a thread's part of the upper or the lower row of a strip, times `factor`, as far as
/// `size` goes.
template <bool IsAligned, typename T, int Blocks>
FERRULE_FUNCTION void store_row(T* row, const float (&sums)[Blocks][4], int half, float factor,
                                int size) {
#pragma unroll
  for (int b = 0; b < Blocks; ++b) {
    const int column = 8 * b + flash_lane() % 4 * 2;
    const auto pair =
        narrow<T>(Vector<float, 2>{sums[b][2 * half] * factor, sums[b][2 * half + 1] * factor});
    if constexpr (IsAligned) {
      if (column < size) store_vector(row + column, pair);
    } else {
      store_lanes(row, column, 1, size - column, pair);
    }
  }
}

}  // namespace ferrule::shader
