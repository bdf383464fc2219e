// What `TiledGemm` needs to multiply 16-bit floats on the tensor cores.
#pragma once

#include "ferrule/gpu/tensor_cores.h"
#include "ferrule/gpu/tiled_gemm.h"

namespace ferrule::shader {

/// A source of 16-bit elements whose lines start anywhere. It loads the aligned 16 bytes that hold
/// a chunk's first element, and the next 16 if it reaches into them, so it stays inside their
/// pages.
template <typename T>
struct ShiftedSource {
  using Element = T;
  enum : int { lanes = 8 };
  struct Held {
    Vector<uint32, 4> words[2];
    int shift;  ///< In elements.
  };

  const T* data;
  int64 lead;

  FERRULE_FUNCTION Held fetch(int64 origin, int64 line, int64 position, int count) const {
    const T* const first = data + origin + line * lead + position;
    Held held = {{}, int(reinterpret_cast<uint64>(first) % 16 / 2)};
    const auto* const words = reinterpret_cast<const uint32*>(first - held.shift);
    if (count > 0) held.words[0] = load_vector<4>(words);
    if (held.shift + count > lanes) held.words[1] = load_vector<4>(words + 4);
    return held;
  }

  FERRULE_FUNCTION Vector<T, lanes> finish(Context, Held held, int count) const {
    uint32 words[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = held.words[i / 4].lanes[i % 4];
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = (held.shift & 4) != 0 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = (held.shift & 2) != 0 ? words[i + 1] : words[i];
    Vector<T, lanes> chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      chunk.pairs[i] = __funnelshift_r(words[i], words[i + 1], held.shift * 16);
    if (count < lanes) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        chunk.pairs[i] &= count > 2 * i + 1 ? 0xffffffff : count > 2 * i ? 0xffff : 0;
    }
    return chunk;
  }
};

/// Its lines are those of the operand, padded so that eight of them meet no bank twice.
template <typename T, bool AlongDepth, int Side, int Depth>
struct MmaBlock {
  using Element = T;
  enum : int { lead = (AlongDepth ? Depth : Side) + 8, size = (AlongDepth ? Side : Depth) * lead };

  template <int Lanes>
  static FERRULE_FUNCTION void put(T* block, int line, int position, Vector<T, Lanes> chunk) {
    store_shared(block + line * lead + position, chunk);
  }

  /// Of 16 by 16 elements, as a left operand.
  static FERRULE_FUNCTION Fragment fragment(const T* block, int lane, int side, int depth) {
    if (AlongDepth) return load_fragment(block + (side + lane % 16) * lead + depth + lane / 16 * 8);
    return load_transposed_fragment(block + (depth + lane / 16 * 8 + lane % 8) * lead + side +
                                    (lane & 8));
  }
};

/// A warp has `Down` by `Across` squares of 16 by 16 sums.
template <typename T, typename Product, int Rows, int Columns, int Depth, int Down, int Across>
struct MmaCore : InStep {
  enum : int {
    rows = Rows,
    columns = Columns,
    depth = Depth,
    height = Rows / (16 * Down),
    width = Columns / (16 * Across),
    slices = gemm_tile_threads / warp_size / (height * width),
  };
  template <bool AlongDepth, int Side>
  using Block = MmaBlock<T, AlongDepth, Side, Depth>;
  using Staged =
      StagedTile<typename Choice<slices == 1, Product, float>::Type, Rows, Columns, slices>;

  float sums[Down][2 * Across][4];

  template <typename A, typename B>
  FERRULE_FUNCTION void multiply(int thread_number, const T* a, const T* b) {
    const int warp = thread_number / warp_size;
    const int lane = thread_number % warp_size;
#pragma unroll
    for (int step = 0; step < Depth; step += 16 * slices) {
      const int k = step + warp / (height * width) * 16;
      Fragment right[Across];
#pragma unroll
      for (int j = 0; j < Across; ++j) {
        const Fragment f = B::fragment(b, lane, (warp % width * Across + j) * 16, k);
        right[j] = {{f.blocks[0], f.blocks[2], f.blocks[1], f.blocks[3]}};
      }
#pragma unroll
      for (int i = 0; i < Down; ++i) {
        const Fragment left = A::fragment(a, lane, (warp / width % height * Down + i) * 16, k);
#pragma unroll
        for (int j = 0; j < 2 * Across; ++j)
          multiply_add<T>(sums[i][j], left, right[j / 2], j % 2 * 2);
      }
    }
  }

  FERRULE_FUNCTION void stage(int thread_number, Staged& staged) const {
    const int warp = thread_number / warp_size;
    const int lane = thread_number % warp_size;
#pragma unroll
    for (int i = 0; i < 2 * Down; ++i) {
      const int row = warp / width % height * Down * 16 + i * 8 + lane / 4;
#pragma unroll
      for (int j = 0; j < 2 * Across; ++j) {
        const float* const pair = &sums[i / 2][j][i % 2 * 2];
        const int column = warp % width * Across * 16 + j * 8 + lane % 4 * 2;
        store_shared(&staged.elements[warp / (height * width)][row][column],
                     narrow<typename Staged::Element>(Vector<float, 2>{{pair[0], pair[1]}}));
      }
    }
  }
};

}  // namespace ferrule::shader
