// A block of a GEMM in bfloat16, on Intel's matrix units.
#if defined(FERRULE_CPU_AMX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_AMX_INL_H
#undef FERRULE_CPU_AMX_INL_H
#else
#define FERRULE_CPU_AMX_INL_H
#endif

#include "kernels/cpu/gemm/amx.h"
#include "kernels/cpu/gemm/packing-inl.h"

#if HWY_TARGET <= HWY_AVX3 && defined(__linux__)
HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

class AmxGemm {
  static constexpr std::int64_t side = Amx::side;
  /// In words. So much of a strip of `a` stays in the first cache.
  static constexpr std::int64_t deepest = 256;
  static constexpr std::int64_t a_stride = deepest + Amx::tile;
  static_assert(deepest <= packed_depth && packed_depth <= 2 * deepest &&
                packed_bytes + side * a_stride * sizeof(float) <= workspace_bytes);

 public:
  AmxGemm(const Matmul& matmul, const MatmulBlock& block)
      : matmul_(matmul),
        block_(block),
        b_words_(reinterpret_cast<float*>(thread_workspace())),
        a_words_(b_words_ + packed_bytes / sizeof(float)) {}

  void run() {
    const Amx tiles;
    const std::int64_t step = equal_piece(block_.k, 2 * deepest, side);
    for (k_ = 0; k_ < block_.k; k_ += step) {
      depth_ = std::min(step, block_.k - k_);
      words_ = round_up(depth_, side) / 2;
      pack_b();
      for (std::int64_t row = 0; row < block_.m; row += side) {
        const std::int64_t rows = std::min(side, block_.m - row);
        pack_a(row, rows);
        for (std::int64_t column = 0; column < block_.n; column += side) {
          HWY_ALIGN float sums[side * side];
          Amx::multiply(a_words_, a_stride, b_words_ + column * words_, words_, sums);
          put_away({sums, side}, row, column, {rows, std::min(side, block_.n - column)});
        }
      }
    }
  }

 private:
  void pack_b() const {
    const TileStrides b = matmul_.b;
    const std::int64_t columns = round_up(block_.n, side);
    const auto* from = reinterpret_cast<const BFloat16*>(block_.b) + k_ * b.row;
    pack_columns<Paired>({from, b.column, b.row, block_.n, depth_}, columns,
                         {b_words_, Amx::tile, words_ * Amx::tile});
    for (std::int64_t column = 0; column < columns; column += Amx::tile) {
      float* const panel = b_words_ + column * words_;
      std::fill(panel + ceil_div(depth_, 2) * Amx::tile, panel + words_ * Amx::tile, 0.0F);
    }
  }

  /// The rows past `count` keep what they held, and their sums are dropped.
  void pack_a(std::int64_t first, std::int64_t count) const {
    const TileStrides a = matmul_.a;
    const auto* from = reinterpret_cast<const BFloat16*>(block_.a) + first * a.row + k_ * a.column;
    if (a.column == 1)
      return pack_rows<Paired>({from, a.row, 1, count, depth_}, {a_words_, a_stride});
    for (std::int64_t row = 0; row < count; ++row)
      store(hn::Zero(float_tag), a_words_ + row * a_stride + words_ - Amx::tile);
    copy_tile(reinterpret_cast<std::byte*>(a_words_), {2 * a_stride, 1},
              reinterpret_cast<const std::byte*>(from), a, {count, depth_}, sizeof(BFloat16));
  }

  HWY_INLINE void put_away(Rows<const float> sums, std::int64_t row, std::int64_t column,
                           TileSize size) const {
    const Rows<BFloat16> out{reinterpret_cast<BFloat16*>(block_.out), matmul_.out.row};
    const Rows<float> kept{reinterpret_cast<float*>(block_.sums), matmul_.block_n};
    const bool is_first = k_ == 0;
    const bool is_last = k_ + depth_ == block_.k;
    for (std::int64_t i = 0; i < size.rows; ++i) {
      for (std::int64_t j = 0; j < size.columns; j += lanes<float>) {
        Floats sum = load(sums[i] + j);
        if (!is_first) sum = hn::Add(sum, load(kept[row + i] + column + j));
        if (is_last && matmul_.keeps_float32) {
          const Rows<float> wide{reinterpret_cast<float*>(block_.out), matmul_.out.row};
          store_up_to(sum, wide[row + i] + column + j, size.columns - j);
        } else if (is_last) {
          store_up_to(sum, out[row + i] + column + j, size.columns - j);
        } else {
          store(sum, kept[row + i] + column + j);
        }
      }
    }
  }

  const Matmul& matmul_;
  const MatmulBlock& block_;
  float* b_words_;
  float* a_words_;
  /// The stretch of k that is being multiplied, and its words, filled up to whole tiles.
  std::int64_t k_ = 0;
  std::int64_t depth_ = 0;
  std::int64_t words_ = 0;
};

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
