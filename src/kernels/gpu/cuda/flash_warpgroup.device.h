// The forward pass of FlashAttention by wgmma, for aligned 16-bit floats on sm_90a.
//
// A threadgroup is one warpgroup, whose sums lie in its registers as those of `mma.sync` do. So
// only the tiles and their products differ from flash_attention.h. Two threadgroups share a compute
// unit, and one's softmax runs under the other's products.
#pragma once

#include "ferrule/gpu/flash_attention.h"
#include "ferrule/gpu/hopper.h"

namespace ferrule::shader {

/// In boxes of 64 columns, swizzled as wgmma reads them.
template <typename T, int Rows, int Columns>
struct SwizzledTile {
  static constexpr int boxes = (Columns + 63) / 64;

  alignas(1024) T at[boxes][Rows][64];

  /// As `FlashTile::fetch_pieces`.
  template <typename Row>
  FERRULE_FUNCTION void fetch(const Row& row, int count, int size) {
    const int top = threadIdx.x / 8;
    const int column = threadIdx.x % 8 * 8;
#pragma unroll
    for (int i = 0; i < Rows; i += flash_threads / 8) {
      const T* const from = row(top + i) + column;
#pragma unroll
      for (int box = 0; box < boxes; ++box) {
        start_copy(&at[box][top + i][column ^ top % 8 * 8], from + 64 * box,
                   top + i < count && 64 * box + column < size);
      }
    }
  }

  template <typename Form>
  FERRULE_FUNCTION void fetch(const StoredRows<Form>& rows, int first, int end) {
    const T* const start = rows.data + first * rows.stride;
    fetch([&](int i) { return start + i * rows.stride; }, end - first, rows.size);
  }

  FERRULE_FUNCTION uint64 descriptor(int row, int column) const {
    return matrix_descriptor(shared_address(this), sizeof(at[0])) +
           ((column / 64 * Rows + row) * 64 + column % 64) * sizeof(T) / 16;
  }
};

/// `Scores::run` and `Values::run` are the instructions, which the host writes.
template <typename Form, typename Tiling, typename Scores, typename Values>
struct WarpgroupTiles {
  using T = typename Form::T;
  static constexpr int strips = Tiling::strips;
  static constexpr int keys = Tiling::tile;

  SwizzledTile<T, Tiling::rows, Tiling::key_features> q;
  SwizzledTile<T, keys, Tiling::key_features> k[2];
  SwizzledTile<T, keys, Tiling::value_features> v[2];
  ArrayTiles<Form, Tiling::rows, keys> arrays;

  /// An instruction takes a strip from each warp.
  template <typename Row>
  FERRULE_FUNCTION void fetch_queries(const Row& row, int count, int size) {
    q.fetch(
        [&](int i) { return row(min((i % 64 / 16 * strips + i / 64) * 16 + i % 16, count - 1)); },
        Tiling::rows, size);
  }

  /// As in `ForwardTiles`. The next tile is on its way while one is multiplied.
  template <typename Pass, typename Online>
  FERRULE_FUNCTION void visit(Context context, Pass& pass, Online& online) {
    const auto fetch = [&](int tile, int turn) {
      if (tile < 0) return;
      k[turn].fetch(pass.k, tile * keys, pass.end);
      v[turn].fetch(pass.v, tile * keys, pass.end);
    };
    int tile = pass.next(context);
    fetch(tile, 0);
    pass.stage(arrays, tile);
#pragma unroll 1
    for (int turn = 0; tile >= 0; turn ^= 1) {
      const uint32 active = pass.walk.active;
      const int next = pass.next(context);
      finish_own_copies();
      publish_to_tensor_cores();
      context.barrier();
      float scores[strips][keys / 8][4] = {};
      start_scores(flat(scores), turn);
      fetch(next, turn ^ 1);
      finish_wgmmas(flat(scores));
      pass.finish_scores(scores, arrays, tile, active);
      if constexpr (Form::arrays > 0) {
        context.barrier();
        pass.stage(arrays, next);
      }
      online.weigh(context, scores);
      add_values(flat(online.sums), flat(scores), turn);
      tile = next;
    }
  }

 private:
  template <int Blocks>
  static FERRULE_FUNCTION auto& flat(float (&sums)[strips][Blocks][4]) {
    return reinterpret_cast<float(&)[strips][4 * Blocks]>(sums);
  }

  FERRULE_FUNCTION void start_scores(float (&scores)[strips][keys / 2], int turn) const {
    begin_wgmmas();
#pragma unroll
    for (int column = 0; column < Tiling::key_features; column += 16) {
#pragma unroll
      for (int s = 0; s < strips; ++s)
        Scores::run(scores[s], q.descriptor(64 * s, column), k[turn].descriptor(0, column), 1);
    }
  }

  template <int Count>
  FERRULE_FUNCTION void add_values(float (&sums)[strips][Count],
                                   const float (&weights)[strips][keys / 2], int turn) const {
    Fragment own[strips][keys / 16];
#pragma unroll
    for (int i = 0; i < strips * keys / 4; ++i) {
      const float* const pair = weights[i / (keys / 4)] + i % (keys / 4) * 2;
      own[i / (keys / 4)][i % (keys / 4) / 4].blocks[i % 4] = Pair<T>::make(pair[0], pair[1]);
    }
    begin_wgmmas();
#pragma unroll
    for (int step = 0; step < keys / 16; ++step) {
#pragma unroll
      for (int s = 0; s < strips; ++s)
        Values::run(sums[s], own[s][step], v[turn].descriptor(16 * step, 0), 1);
    }
    finish_wgmmas(sums);
  }
};

}  // namespace ferrule::shader
