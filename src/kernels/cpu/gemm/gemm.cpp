// GEMM: a matmul of any layouts, a block at a time.
//
// A block of `b` is packed into panels that stay in the second-level cache, and strips of `a` pass
// over them. `a` is read in place where its rows are contiguous and need no conversion.
#include "base/cancellation.h"
#include "kernels/cpu/gemm/matmul.h"
#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/gemm/gemm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm/amx-inl.h"
#include "kernels/cpu/gemm/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

template <typename Format>
class BlockGemm {
  using T = typename Format::Element;
  using Word = typename Format::Word;
  static constexpr std::int64_t width = panel_width<Word>;
  /// How many rows of `a` are packed at once if it is transposed.
  static constexpr std::int64_t transposed_rows = 192 / sizeof(Word);
  static constexpr std::int64_t bundle_words = (packed_depth + 2) * bundle_width<Word>;
  static constexpr std::int64_t b_bytes =
      std::max(panels_bytes, (wide_depth + spare_rows) * wide_row_bytes);
  static_assert(b_bytes + transposed_rows / bundle_rows<Word> * bundle_words * sizeof(Word) <=
                workspace_bytes);

 public:
  BlockGemm(const Matmul& matmul, const MatmulBlock& block)
      : matmul_(matmul),
        block_(block),
        a_words_(reinterpret_cast<Word*>(thread_workspace() + b_bytes)) {}

  void run() {
    const std::int64_t deepest =
        has_wide_blocks(matmul_) ? wide_depth : packed_depth * Format::per_word;
    const std::int64_t step = equal_piece(block_.k, deepest, 32);
    const std::int64_t height = matmul_.a.column == 1 ? strip_rows : transposed_rows;
    for (k_ = 0; k_ < block_.k; k_ += step) {
      cancellation_point();
      depth_ = std::min(step, block_.k - k_);
      words_ = ceil_div(depth_, Format::per_word);
      prepare_b();
      for (std::int64_t row = 0; row < block_.m; row += height) {
        if (prefetches()) upcoming_ = rows_after(row, height);
        multiply_rows(row, std::min(height, block_.m - row));
      }
    }
  }

 private:
  /// A small or little-used `b` is read in place too.
  [[nodiscard]] bool b_stays(std::int64_t columns) const {
    return std::is_same_v<T, Word> && matmul_.b.column == 1 &&
           columns == covered_columns<Word>(columns) &&
           (block_.m <= 2 * strip_rows || matmul_.b.row * depth_ <= 4096);
  }
  [[nodiscard]] const T* b_at(std::int64_t column) const {
    return reinterpret_cast<const T*>(block_.b) + k_ * matmul_.b.row + column * matmul_.b.column;
  }

  /// A shallow GEMM has too few turns for it.
  [[nodiscard]] bool prefetches() const { return words_ >= 2 * strip_rows * steps_in_turn; }
  /// The part of `a` that is read after the rows from `row` on.
  [[nodiscard]] RowPrefetcher rows_after(std::int64_t row, std::int64_t height) const {
    const bool is_last = row + height >= block_.m;
    const std::int64_t first = is_last ? 0 : row + height;
    const std::int64_t k = is_last ? k_ + depth_ : k_;
    if (k == block_.k) return {};
    const TileStrides strides = matmul_.a;
    const T* a = reinterpret_cast<const T*>(block_.a) + first * strides.row + k * strides.column;
    const std::int64_t rows = std::min(height, block_.m - first);
    const std::int64_t depth = std::min(depth_, block_.k - k);
    if (strides.column == 1) return {a, strides.row, rows, depth};
    return {a, strides.column, depth, rows};
  }

  void prepare_b() {
    panels_ = workspace_panels<Word>(words_);
    const std::int64_t first = b_stays(width) ? round_down(block_.n, width) : 0;
    const std::int64_t columns = block_.n - first;
    if (columns == 0 || (first + width > block_.n && b_stays(columns))) return;
    pack_columns<Format>({b_at(first), matmul_.b.column, matmul_.b.row, columns, depth_},
                         packed_columns<Word>(columns), {panel_at(first), width, panels_.stride});
  }
  [[nodiscard]] Word* panel_at(std::int64_t column) const {
    return panels_.data + column / width * panels_.stride;
  }

  void multiply_rows(std::int64_t first, std::int64_t count) {
    const TileStrides strides = matmul_.a;
    const T* a = reinterpret_cast<const T*>(block_.a) + first * strides.row + k_ * strides.column;
    StripGemm<Word> strip{
        .a = a_words_, .a_strides = {}, .b = {}, .depth = words_, .out = {}, .accumulate = false};
    if (strides.column != 1) {
      pack_bundles<Format>({a, 1, strides.column, block_.m - first, depth_}, count,
                           {a_words_, bundle_words});
      strip.a_strides = {1, bundle_width<Word>};
    } else if (sizeof(T) * Format::per_word == sizeof(Word) && depth_ % Format::per_word == 0 &&
               strides.row % Format::per_word == 0) {
      strip.a = reinterpret_cast<const Word*>(a);
      strip.a_strides = {strides.row / Format::per_word, 1};
    } else {
      pack_rows<Format>({a, strides.row, 1, count, depth_}, {a_words_, packed_depth});
      strip.a_strides = {packed_depth, 1};
    }
    for (std::int64_t row = 0; row < count; row += strip_rows) {
      // Only bundles hold several strips.
      StripGemm<Word> here = strip;
      here.a += row / bundle_rows<Word> * bundle_words + row % bundle_rows<Word>;
      for (std::int64_t column = 0; column < block_.n; column += width) {
        multiply_tile(
            here, first + row, column,
            {std::min<std::int64_t>(strip_rows, count - row), std::min(width, block_.n - column)});
      }
    }
  }

  HWY_INLINE void multiply_tile(StripGemm<Word> strip, std::int64_t row, std::int64_t column,
                                TileSize size) {
    const Rows<T> out =
        Rows<T>{reinterpret_cast<T*>(block_.out), matmul_.out.row}.from(row, column);
    strip.b = {panel_at(column), width};
    HWY_ALIGN Word tile[strip_rows * width];
    strip.out = {tile, width};
    if constexpr (std::is_same_v<T, Word>) {
      if (b_stays(size.columns)) strip.b = {b_at(column), matmul_.b.row};
      if (size.columns == covered_columns<Word>(size.columns)) {
        strip.out = out;
        strip.accumulate = k_ > 0;
        return multiply(strip, size);
      }
    } else if (depth_ < block_.k) {
      strip.out =
          Rows<Word>{reinterpret_cast<Word*>(block_.sums), matmul_.block_n}.from(row, column);
      strip.accumulate = k_ > 0;
    }
    multiply(strip, size);
    if (is_half_type<T> && k_ + depth_ < block_.k) return;
    for (std::int64_t i = 0; i < size.rows; ++i) {
      for (std::int64_t j = 0; j < size.columns; j += lanes<T>) {
        Vector<T> sum = load(strip.out[i] + j);
        if (!is_half_type<T> && k_ > 0)
          sum = hn::Add(load_up_to(out[i] + j, size.columns - j), sum);
        if (is_half_type<T> && matmul_.keeps_float32) {
          const Rows<Word> wide{reinterpret_cast<Word*>(block_.out), matmul_.out.row};
          store_up_to(sum, wide[row + i] + column + j, size.columns - j);
        } else {
          store_up_to(sum, out[i] + j, size.columns - j);
        }
      }
    }
  }

  HWY_INLINE void multiply(const StripGemm<Word>& strip, TileSize size) {
    using Arithmetic = ArithmeticOf<Format>;
    if (prefetches() && size.rows == strip_rows && size.columns > width / 2)
      return micro_kernel<Arithmetic, strip_rows, panel_vectors>(strip, upcoming_);
    multiply_strip<Arithmetic>(strip, size.rows, size.columns);
  }

  const Matmul& matmul_;
  const MatmulBlock& block_;
  Panels<Word> panels_{};
  Word* a_words_;
  RowPrefetcher upcoming_;
  /// The stretch of k that is being multiplied.
  std::int64_t k_ = 0;
  std::int64_t depth_ = 0;
  std::int64_t words_ = 0;
};

}  // namespace

void gemm(const Matmul& matmul, const MatmulBlock& block) {
#if HWY_TARGET <= HWY_AVX3 && defined(__linux__)
  if (suits_amx(matmul)) return AmxGemm(matmul, block).run();
#endif
  visit_format(matmul.dtype, [&]<typename Format>(std::type_identity<Format>) {
    BlockGemm<Format>(matmul, block).run();
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(gemm);
#endif
