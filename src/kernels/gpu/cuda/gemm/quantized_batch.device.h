// The matmul of a small batch by quantized weights, on the tensor cores.
//
// A threadgroup takes `32 * Down` rows of the weights, and blocks of them go through a ring in
// shared memory, the first while the kernels ahead still run. Each block brings its part of the
// vectors, which for few rows would be more bytes than the codes. So tiles are tall, and the
// threadgroups of a cluster share out the depth instead.
//
// A warp has 32 rows and a *stretch* of a block, of which four lanes each take a unit. That is not
// the order along k that the instruction has in mind, but the vectors are read in the same one.
#pragma once

#include "ferrule/gpu/code_blocks.h"

namespace ferrule::shader {

/// For `8 * Blocks` vectors. A threadgroup has `Down` by `Along` warps.
template <typename Format, bool Aligned, int Blocks, int Down, int Along, int Stages, int Cluster>
class QuantizedBatch {
  using T = typename Format::Element;
  static constexpr int unit = 32;
  static constexpr int depth = Along * 4 * unit;
  static constexpr int rows = 32 * Down;
  static constexpr int vectors = 8 * Blocks;
  static constexpr int threads = Down * Along * warp_size;
  using Codes = CodeBlock<Format, rows, depth>;
  using Loader = CodeLoader<Codes, Aligned, threads>;

  struct Stage {
    Codes codes;
    T x[vectors][depth + 16];
  };

 public:
  union Memory {
    Stage stages[Stages];
    float sums[Along][vectors][rows + 4];
  };

  FERRULE_FUNCTION QuantizedBatch(Context context, Memory& memory, CodeSource source,
                                  const QuantizedGemvParameters& sizes)
      : memory_(memory),
        source_(source),
        thread_(context.thread_index().y * warp_size + context.thread_index().x) {
    const int span = ((sizes.k + depth - 1) / depth + Cluster - 1) / Cluster * depth;
    first_ = context.group_index().x % Cluster * span;
    length_ = min(span, sizes.k - first_);
    if (sizes.loads_early) begin(0, context.group_index().x % uint32(sizes.column_blocks), sizes);
  }

  template <typename Result>
  FERRULE_FUNCTION void run(Context context, const T* x, const uint32* left_indices,
                            const uint32* right_indices, Result result,
                            const QuantizedGemvParameters& sizes) {
    const QuantizedBlock block(context, left_indices, right_indices, sizes);
    if (!sizes.loads_early) begin(block.right, block.column_block, sizes);
    const int first_vector = block.vector_block * vectors;
    const int count = min(vectors, sizes.m - first_vector);
    x += (block.left * sizes.m + first_vector) * sizes.k + first_;
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) start_vectors(stage, x, count, stage * depth);

    float sums[2][Blocks][4] = {};
    int stage = 0;
    int spent = Stages - 1;
#pragma unroll 1
    for (int done = 0; done < length_; done += depth) {
      asm volatile("cp.async.wait_group %0;" ::"n"(Stages - 2) : "memory");
      context.barrier();
      const int ahead = done + (Stages - 1) * depth;
      const bool refills = done != 0 && ahead < length_;
      Loader loader;
      if (refills) {
        loader.fetch_factors(source_, window(ahead), thread_);
        Loader::start_codes(memory_.stages[spent].codes, source_, window(ahead), thread_);
      }
      if (done != 0) start_vectors(spent, x, count, ahead);
      multiply(sums, memory_.stages[stage]);
      if (refills)
        loader.commit_factors(memory_.stages[spent].codes, source_, window(ahead), thread_);
      spent = stage;
      stage = stage + 1 == Stages ? 0 : stage + 1;
    }
    context.barrier();
    store(sums);
    meet(context);
    add_up(context, result, block.pair * sizes.m + first_vector, block.column_block, count);
    if (Cluster > 1) meet(context);
  }

 private:
  FERRULE_FUNCTION CodeWindow window(int done) const {
    return {origin_ + done, lines_, min(depth, length_ - done)};
  }

  /// A column block counts the threadgroups of a cluster apart.
  FERRULE_FUNCTION void begin(int64 matrix, uint32 column_block,
                              const QuantizedGemvParameters& sizes) {
    const int row = column_block / Cluster * rows;
    origin_ = (matrix * sizes.n + row) * sizes.k + first_;
    lines_ = min(rows, sizes.n - row);
    Loader loaders[Stages];
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      loaders[stage].fetch_factors(source_, window(stage * depth), thread_);
      if (stage * depth < length_)
        Loader::start_codes(memory_.stages[stage].codes, source_, window(stage * depth), thread_);
    }
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage)
      loaders[stage].commit_factors(memory_.stages[stage].codes, source_, window(stage * depth),
                                    thread_);
  }

  /// Where a chunk of 8 elements lies in its row, so that lanes meet no bank twice.
  static FERRULE_FUNCTION uint32 place_of(uint32 chunk) { return 8 * (chunk ^ (chunk >> 3 & 1)); }

  /// It also ends the stage's group of copies. The products of absent vectors are never read.
  FERRULE_FUNCTION void start_vectors(int stage, const T* x, int count, int done) const {
    constexpr uint32 chunks = depth / 8;
    constexpr int pace = threads / chunks;
    const uint32 chunk = thread_ % chunks;
#pragma unroll
    for (int top = 0; top < vectors; top += pace) {
      const int vector = top + thread_ / chunks;
      if (vector < count && done < length_) {
        start_copy(&memory_.stages[stage].x[vector][place_of(chunk)],
                   x + uint64(uint32(vector)) * uint32(source_.lead) + (done + 8 * chunk),
                   done + int(8 * chunk) < length_);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  /// Of the lane's first row. Lanes that read together have lines which are four apart.
  FERRULE_FUNCTION int own_line() const {
    return thread_ / warp_size % Down * 32 + (thread_ & 4) + thread_ / 8 % 4;
  }

  FERRULE_FUNCTION void multiply(float (&sums)[2][Blocks][4], const Stage& stage) const {
    const uint32 own = thread_ / (warp_size * Down) * 4 + thread_ % 4;
    uint32 words[4][Format::bits];
#pragma unroll
    for (int r = 0; r < 4; ++r) stage.codes.read(words[r], own_line() + 8 * r, own * Format::bits);
    uint32 factors[4];
#pragma unroll
    for (int chunk = 0; chunk < unit / 8; ++chunk) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (chunk == 0 || (chunk == 2 && Format::group_size == 16))
          factors[r] = stage.codes.factors_at(own_line() + 8 * r, own * unit + 8 * chunk);
      }
      Fragment values[Blocks];
#pragma unroll
      for (int b = 0; b < Blocks; ++b) {
        values[b] = bit_cast<Fragment>(*reinterpret_cast<const Vector<uint32, 4>*>(
            &stage.x[8 * b + thread_ % warp_size / 4][place_of(own * (unit / 8) + chunk)]));
      }
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        Fragment weights;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int r = step % 2 * 2 + i % 2;
          weights.blocks[i] = Format::neighbours(words[r], chunk, step / 2 * 2 + i / 2, factors[r]);
        }
#pragma unroll
        for (int b = 0; b < Blocks; ++b)
          multiply_add<T>(sums[step % 2][b], weights, values[b], step / 2 * 2);
      }
    }
  }

  FERRULE_FUNCTION void store(const float (&sums)[2][Blocks][4]) const {
#pragma unroll
    for (int i = 0; i < 8 * Blocks; ++i) {
      memory_.sums[thread_ / (warp_size * Down)][i / 8 * 8 + thread_ % 4 * 2 + i % 2]
                  [own_line() + i % 8 / 2 * 8] = sums[i / 4 % 2][i / 8][i % 4];
    }
  }

  static FERRULE_FUNCTION void meet(Context context) {
    if constexpr (Cluster == 1) {
      context.barrier();
    } else {
      // Shared memory has no cache, so after this barrier the others see what it holds. A release
      // would also wait for the stores to the product.
      context.barrier();
      asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    }
  }

  /// In that threadgroup of the cluster.
  static FERRULE_FUNCTION float twin_of(const float& own, int rank) {
    if constexpr (Cluster == 1) {
      return own;
    } else {
      float value;
      asm volatile(
          "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %1, %2;"
          " ld.shared::cluster.f32 %0, [twin];}"
          : "=f"(value)
          : "r"(shared_address(&own)), "r"(rank));
      return value;
    }
  }

  /// Each threadgroup of the cluster takes a share of the rows.
  template <typename Result>
  FERRULE_FUNCTION void add_up(Context context, Result result, int64 first_vector,
                               uint32 column_block, int count) const {
    constexpr uint32 share = rows / Cluster;
    const int row = column_block % Cluster * share + thread_ % share;
#pragma unroll 1
    for (int vector = thread_ / share; vector < count && row < lines_; vector += threads / share) {
      float total = 0;
#pragma unroll
      for (int i = 0; i < Cluster * Along; ++i)
        total += twin_of(memory_.sums[i % Along][vector][row], i / Along);
      result.put(context, first_vector + vector, column_block / Cluster * rows + row, total);
    }
  }

  Memory& memory_;
  CodeSource source_;
  uint32 thread_;
  int first_;   ///< Of its share of the depth.
  int length_;  ///< Which may be none.
  uint64 origin_;
  int lines_;
};

}  // namespace ferrule::shader
