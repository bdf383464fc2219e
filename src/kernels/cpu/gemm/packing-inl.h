// Packing the operands of a GEMM, for matrices and for convolutions.
#if defined(FERRULE_CPU_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_PACKING_INL_H
#undef FERRULE_CPU_PACKING_INL_H
#else
#define FERRULE_CPU_PACKING_INL_H
#endif

#include "kernels/cpu/gemm/matmul.h"
#include "kernels/cpu/gemm/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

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

/// Columns of words, in panels of `width` that lie `stride` apart. A row of a panel is contiguous.
template <typename Word>
struct Panels {
  Word* data;
  std::int64_t width;
  std::int64_t stride;

  [[nodiscard]] Panels from(std::int64_t row) const { return {data + row * width, width, stride}; }
};

/// Packing may write so many rows too many. It is odd, so that panels start in different sets of
/// the cache.
inline constexpr std::int64_t spare_rows = 17;

/// Where a thread packs the second operand of a GEMM, of at most `packed_bytes`.
template <typename Word>
HWY_INLINE Panels<Word> workspace_panels(std::int64_t words) {
  return {reinterpret_cast<Word*>(thread_workspace()), panel_width<Word>,
          ((words + spare_rows - 1) | 1) * panel_width<Word>};
}
inline constexpr std::int64_t panels_bytes = packed_bytes + spare_rows * packed_row_bytes;

/// The columns that the micro-kernels compute, to cover so many in several panels.
template <typename Word>
constexpr std::int64_t packed_columns(std::int64_t columns) {
  return round_up(columns, panel_width<Word> / 2);
}

/// Packs lines as `columns` columns: a row of the result has one word of each.
template <typename Format>
HWY_NOINLINE void pack_columns(const Lines<typename Format::Element>& lines, std::int64_t columns,
                               Panels<typename Format::Word> to) {
  using Word = typename Format::Word;
  constexpr std::int64_t side = lanes<Word>;
  const auto [data, stride, k_stride, count, depth] = lines;
  const std::int64_t words = ceil_div(depth, Format::per_word);
  if (stride == 1) {
    for (std::int64_t word = 0; word < words; ++word) {
      const std::int64_t k = word * Format::per_word;
      Word* row = to.data + word * to.width;
      for (std::int64_t line = 0, at = 0; line < columns; line += side, at += side) {
        if (at == to.width) at = 0, row += to.stride;
        prefetch(data + k * k_stride + line, 6 * k_stride);
        store(Format::across(data + k * k_stride + line, k_stride, depth - k, count - line),
              row + at);
      }
    }
    return;
  }
  for (std::int64_t line = 0; line < columns; line += side) {
    const Rows<Word> panel{to.data + line / to.width * to.stride + line % to.width, to.width};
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
      for (int i = 0; i < side; ++i) store(square[i], panel[word + i]);
    }
  }
}

/// A bundle has, for each k, one word of each of a few whole strips, and some padding.
template <typename Word>
inline constexpr std::int64_t bundle_width = std::max<std::int64_t>(8, lanes<Word>);
template <typename Word>
inline constexpr std::int64_t bundle_rows = round_down(bundle_width<Word>, strip_rows);

/// Packs the first `rows` of lines that lie side by side, as bundles that are `stride` apart.
template <typename Format>
HWY_NOINLINE void pack_bundles(const Lines<typename Format::Element>& lines, std::int64_t rows,
                               Rows<typename Format::Word> bundles) {
  using Word = typename Format::Word;
  const auto [data, stride, k_stride, count, depth] = lines;
  for (std::int64_t k = 0; k < depth; k += Format::per_word) {
    Word* to = bundles.data + k / Format::per_word * bundle_width<Word>;
    for (std::int64_t row = 0; row < rows; row += bundle_rows<Word>, to += bundles.stride) {
      const auto* from = data + k * k_stride + row;
      prefetch(from, 8 * k_stride);
      FERRULE_UNROLL
      for (std::int64_t i = 0; i < bundle_width<Word>; i += lanes<Word>)
        store(Format::across(from + i, k_stride, depth - k, count - row - i), to + i);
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

/// So that the formats which multiply the same words share their inner loops.
template <typename Format>
using ArithmeticOf = std::conditional_t<Format::per_word == 1, MultiplyAdd, Format>;

/// Calls `visit(std::type_identity<Format>{})` with the fastest format for the dtype.
template <typename Visitor>
void visit_format(Dtype dtype, const Visitor& visit) {
#if HWY_TARGET <= HWY_AVX3
  if (dtype == Dtype::BFloat16 && __builtin_cpu_supports("avx512bf16"))
    return visit(std::type_identity<Paired>{});
#endif
  visit_real(dtype,
             [&]<typename T>(std::type_identity<T>) { visit(std::type_identity<Widened<T>>{}); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
