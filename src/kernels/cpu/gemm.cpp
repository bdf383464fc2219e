// The general matrix product.
//
// A block of `b` is packed into panels that stay in the second-level cache, and strips of `a` pass
// over them. `a` is read in place where its rows are contiguous and need no conversion.
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// A format says how elements become the *words* that are multiplied. Here each becomes one.
template <typename T>
struct Widened : MultiplyAdd {
  using Element = T;
  using Word = Wide<T>;
  static constexpr std::int64_t per_word = 1;

  /// From up to `count` elements that follow each other along k.
  static HWY_INLINE Vector<T> along(const T* from, std::int64_t count) {
    return load_up_to(from, count);
  }
  /// One word from each of up to `count` neighbouring lines, which have `depth` elements left.
  static HWY_INLINE Vector<T> across(const T* from, std::int64_t /*k_stride*/,
                                     std::int64_t /*depth*/, std::int64_t count) {
    return load_up_to(from, count);
  }
};

#if HWY_TARGET <= HWY_AVX3
/// Two bfloat16 that follow each other along k are one word, for AVX512-BF16's dot product, which
/// takes subnormals as zero.
struct Paired {
  using Element = BFloat16;
  using Word = float;
  static constexpr std::int64_t per_word = 2;

  static HWY_INLINE Floats add_product(Floats a, Floats b, Floats sum) {
    // The intrinsic would need a target of its own for every function that it is inlined into.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
  static HWY_INLINE Floats along(const BFloat16* from, std::int64_t count) {
    return hn::BitCast(float_tag, load_lanes(Tag<std::uint16_t>(),
                                             reinterpret_cast<const std::uint16_t*>(from), count));
  }
  static HWY_INLINE Floats across(const BFloat16* from, std::int64_t k_stride, std::int64_t depth,
                                  std::int64_t count) {
    const Floats first = as_floats(hn::ShiftRight<16>(as_words(load_up_to(from, count))));
    return depth > 1 ? hn::Or(first, load_up_to(from + k_stride, count)) : first;
  }
};
#endif

/// Some rows of `a` or columns of `b`. One of the strides is 1.
template <typename T>
struct Lines {
  const T* data;
  std::int64_t stride;
  std::int64_t k_stride;
  std::int64_t count;
  std::int64_t depth;
};

/// Packs lines as `width` columns, padded with zeros: a row of the result has one word of each.
template <typename Format>
HWY_NOINLINE void pack_columns(const Lines<typename Format::Element>& lines, std::int64_t width,
                               Rows<typename Format::Word> to) {
  using Word = typename Format::Word;
  constexpr std::int64_t side = lanes<Word>;
  const auto [data, stride, k_stride, count, depth] = lines;
  const std::int64_t words = ceil_div(depth, Format::per_word);
  if (stride == 1) {
    for (std::int64_t word = 0; word < words; ++word) {
      const std::int64_t k = word * Format::per_word;
      for (std::int64_t line = 0; line < width; line += side) {
        prefetch(data + k * k_stride + line, 8 * k_stride);
        store(Format::across(data + k * k_stride + line, k_stride, depth - k, count - line),
              to[word] + line);
      }
    }
    return;
  }
  for (std::int64_t line = 0; line < width; line += side) {
    for (std::int64_t word = 0; word < words; word += side) {
      const std::int64_t k = word * Format::per_word;
      Vector<Word> square[side];
      FERRULE_UNROLL
      for (int i = 0; i < side; ++i) {
        const auto* from = data + std::min(line + i, count - 1) * stride + k;
        prefetch(from, side * stride);
        square[i] = Format::along(from, depth - k);
      }
      transpose(square);
      FERRULE_UNROLL
      for (int i = 0; i < side; ++i) store(square[i], to[word + i] + line);
    }
  }
}

/// Converts lines that are contiguous along k to rows of words.
template <typename Format>
void pack_rows(const Lines<typename Format::Element>& lines, Rows<typename Format::Word> to) {
  constexpr std::int64_t step = lanes<typename Format::Word> * Format::per_word;
  for (std::int64_t line = 0; line < lines.count; ++line) {
    const auto* from = lines.data + line * lines.stride;
    for (std::int64_t k = 0; k < lines.depth; k += step) {
      prefetch(from + k, lines.count * lines.stride);
      store(Format::along(from + k, lines.depth - k), to[line] + k / Format::per_word);
    }
  }
}

template <typename Format>
class BlockProduct {
  using T = typename Format::Element;
  using Word = typename Format::Word;
  static constexpr std::int64_t width = panel_width<Word>;
  /// How many rows of `a` are packed at once if it is transposed: whole strips and whole vectors.
  static constexpr std::int64_t transposed_rows = 192 / sizeof(Word);
  static_assert(packed_depth * (packed_row_bytes + 192) <= workspace_bytes);

 public:
  BlockProduct(const Product& product, const ProductBlock& block)
      : product_(product),
        block_(block),
        b_words_(reinterpret_cast<Word*>(thread_workspace())),
        a_words_(b_words_ + packed_depth * packed_row_bytes / sizeof(Word)) {}

  void run() {
    constexpr std::int64_t deepest = packed_depth * Format::per_word;
    const std::int64_t step = round_up(ceil_div(block_.k, ceil_div(block_.k, deepest)), 32);
    const std::int64_t height = product_.a.column == 1 ? strip_rows : transposed_rows;
    for (k_ = 0; k_ < block_.k; k_ += step) {
      depth_ = std::min(step, block_.k - k_);
      words_ = ceil_div(depth_, Format::per_word);
      prepare_b();
      for (std::int64_t row = 0; row < block_.m; row += height) {
        multiply_rows(row, std::min(height, block_.m - row));
      }
    }
  }

 private:
  /// A small or little-used `b` is read in place too.
  [[nodiscard]] bool b_stays(std::int64_t columns) const {
    return std::is_same_v<T, Word> && product_.b.column == 1 &&
           columns == covered_columns<Word>(columns) &&
           (block_.m <= 2 * strip_rows || product_.b.row * depth_ <= 4096);
  }
  [[nodiscard]] const T* b_at(std::int64_t column) const {
    return reinterpret_cast<const T*>(block_.b) + k_ * product_.b.row + column * product_.b.column;
  }
  [[nodiscard]] Word* panel_at(std::int64_t column) const {
    return b_words_ + column * round_up(words_, 16);
  }

  void prepare_b() {
    for (std::int64_t column = 0; column < block_.n; column += width) {
      const std::int64_t columns = std::min(width, block_.n - column);
      if (b_stays(columns)) continue;
      pack_columns<Format>({b_at(column), product_.b.column, product_.b.row, columns, depth_},
                           covered_columns<Word>(columns), {panel_at(column), width});
    }
  }

  void multiply_rows(std::int64_t first, std::int64_t count) {
    const TileStrides strides = product_.a;
    const T* a = reinterpret_cast<const T*>(block_.a) + first * strides.row + k_ * strides.column;
    const Lines<T> lines{a, strides.row, strides.column, count, depth_};
    StripProduct<Word> strip{
        .a = a_words_, .a_strides = {}, .b = {}, .depth = words_, .out = {}, .accumulate = false};
    if (strides.column != 1) {
      pack_columns<Format>(lines, round_up(count, lanes<Word>), {a_words_, transposed_rows});
      strip.a_strides = {1, transposed_rows};
    } else if (sizeof(T) * Format::per_word == sizeof(Word) && depth_ % Format::per_word == 0 &&
               strides.row % Format::per_word == 0) {
      strip.a = reinterpret_cast<const Word*>(a);
      strip.a_strides = {strides.row / Format::per_word, 1};
    } else {
      pack_rows<Format>(lines, {a_words_, packed_depth});
      strip.a_strides = {packed_depth, 1};
    }
    for (std::int64_t row = 0; row < count; row += strip_rows) {
      const StripProduct<Word> here = with_rows_from(strip, row);
      for (std::int64_t column = 0; column < block_.n; column += width) {
        multiply_tile(
            here, first + row, column,
            {std::min<std::int64_t>(strip_rows, count - row), std::min(width, block_.n - column)});
      }
    }
  }

  static StripProduct<Word> with_rows_from(StripProduct<Word> strip, std::int64_t row) {
    strip.a += row * strip.a_strides.row;
    return strip;
  }

  HWY_INLINE void multiply_tile(StripProduct<Word> strip, std::int64_t row, std::int64_t column,
                                TileSize size) {
    const Rows<T> out =
        Rows<T>{reinterpret_cast<T*>(block_.out), product_.out.row}.from(row, column);
    strip.b = {panel_at(column), width};
    HWY_ALIGN Word tile[strip_rows * width];
    strip.out = {tile, width};
    if constexpr (std::is_same_v<T, Word>) {
      if (b_stays(size.columns)) strip.b = {b_at(column), product_.b.row};
      if (size.columns == covered_columns<Word>(size.columns)) {
        strip.out = out;
        strip.accumulate = k_ > 0;
        return multiply_strip<Arithmetic>(strip, size.rows, size.columns);
      }
    } else if (depth_ < block_.k) {
      strip.out =
          Rows<Word>{reinterpret_cast<Word*>(block_.sums), product_.block_n}.from(row, column);
      strip.accumulate = k_ > 0;
    }
    multiply_strip<Arithmetic>(strip, size.rows, size.columns);
    if (is_half_type<T> && k_ + depth_ < block_.k) return;
    for (std::int64_t i = 0; i < size.rows; ++i) {
      for (std::int64_t j = 0; j < size.columns; j += lanes<T>) {
        Vector<T> sum = load(strip.out[i] + j);
        if (!is_half_type<T> && k_ > 0)
          sum = hn::Add(load_up_to(out[i] + j, size.columns - j), sum);
        store_up_to(sum, out[i] + j, size.columns - j);
      }
    }
  }

  /// So that the formats which multiply the same words share their inner loops.
  using Arithmetic = std::conditional_t<Format::per_word == 1, MultiplyAdd, Format>;

  const Product& product_;
  const ProductBlock& block_;
  Word* b_words_;
  Word* a_words_;
  /// The stretch of k that is being multiplied.
  std::int64_t k_ = 0;
  std::int64_t depth_ = 0;
  std::int64_t words_ = 0;
};

}  // namespace

void run_packed(const Product& product, const ProductBlock& block) {
#if HWY_TARGET <= HWY_AVX3
  if (product.dtype == Dtype::BFloat16 && __builtin_cpu_supports("avx512bf16")) {
    return BlockProduct<Paired>(product, block).run();
  }
#endif
  visit_real(product.dtype, [&]<typename T>(std::type_identity<T>) {
    BlockProduct<Widened<T>>(product, block).run();
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(run_packed);

void multiply_packed(const Product& product, const ProductBlock& block) {
  HWY_DYNAMIC_DISPATCH(run_packed)(product, block);
}

}  // namespace ferrule::detail::cpu
#endif
