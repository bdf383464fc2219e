// Copying an input tile, and multiplying the windows in it by panels. See Note [im2col].
#if defined(FERRULE_CPU_IM2COL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_IM2COL_INL_H
#undef FERRULE_CPU_IM2COL_INL_H
#else
#define FERRULE_CPU_IM2COL_INL_H
#endif

#include <span>

#include "kernels/cpu/conv/im2col.h"
#include "kernels/cpu/gemm/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

/// One group's channels of the array that input tiles are cut from.
template <typename T>
struct Image {
  const T* data;
  std::int64_t pixel_step;
  const ConvolutionAxes& axes;
};

/// It writes whole vectors, so runs must come in order.
template <typename Format>
HWY_INLINE void copy_words(const typename Format::Element* from, std::int64_t count,
                           typename Format::Word* to) {
  constexpr std::int64_t step = lanes<typename Format::Word> * Format::per_word;
  for (std::int64_t i = 0; i < count; i += step)
    store(Format::along(from + i, count - i), to + i / Format::per_word);
}

template <typename Format>
HWY_NOINLINE void copy_input_tile(const Image<typename Format::Element>& image, const Box& pixels,
                                  const Box& taps, const InputTile& input_tile,
                                  typename Format::Word* to) {
  const ConvolutionAxes& axes = image.axes;
  const auto place = [&](int i, std::int64_t at) {
    const ConvolutionAxis& axis = axes[i];
    return pixels.first[i + 1] * axis.stride + taps.first[i] * axis.dilation - axis.padding +
           (input_tile.shares[i]
                ? at
                : at / taps.size[i] * axis.stride + at % taps.size[i] * axis.dilation);
  };
  const auto is_inside = [&](int i, std::int64_t at) { return at >= 0 && at < axes[i].input; };
  const std::int64_t channels = taps.size[3];
  const std::int64_t length = input_tile.size[3];
  const std::int64_t width = input_tile.width;
  const std::int64_t step = image.pixel_step;
  const std::int64_t left = place(2, 0);
  const std::int64_t begin = std::clamp<std::int64_t>(-left, 0, length);
  const std::int64_t end = std::clamp(axes[2].input - left, begin, length);
  for (std::int64_t line = 0; line < volume(input_tile.size) / length;
       ++line, to += length * width) {
    const std::int64_t plane = line / input_tile.size[2];
    const std::int64_t depth = place(0, plane % input_tile.size[1]);
    const std::int64_t row = place(1, line % input_tile.size[2]);
    if (!is_inside(0, depth) || !is_inside(1, row)) {
      std::fill_n(to, length * width, 0);
      continue;
    }
    const std::int64_t item = pixels.first[0] + plane / input_tile.size[1];
    const auto* from =
        image.data + taps.first[3] +
        ((item * axes[0].input + depth) * axes[1].input + row) * axes[2].input * step;
    if (!input_tile.shares[2]) {
      for (std::int64_t at = 0; at < length; ++at) {
        const std::int64_t column = place(2, at);
        if (is_inside(2, column)) {
          copy_words<Format>(from + column * step, channels, to + at * width);
        } else {
          std::fill_n(to + at * width, width, 0);
        }
      }
      continue;
    }
    std::fill_n(to, begin * width, 0);
    if (step == channels && channels % Format::per_word == 0 && begin < end) {
      copy_words<Format>(from + (left + begin) * step, (end - begin) * step, to + begin * width);
    } else {
      for (std::int64_t at = begin; at < end; ++at)
        copy_words<Format>(from + (left + at) * step, channels, to + at * width);
    }
    std::fill(to + end * width, to + length * width, 0);
  }
}

/// Row i of the first operand has its k-th word at `rows[i][offsets[k]]`.
template <typename Word>
struct GatheredStrip {
  std::array<const Word*, strip_rows> rows;
  std::array<Word*, strip_rows> out;
  std::span<const std::int32_t> offsets;
  bool accumulate;
};

template <typename Arithmetic, int Vectors, typename Word>
HWY_NOINLINE void multiply_gathered(const GatheredStrip<Word>& strip, const Word* panel,
                                    std::int64_t column) {
  Vector<Word> sums[strip_rows][Vectors];
  const Word* rows[strip_rows];
  FERRULE_UNROLL
  for (int i = 0; i < strip_rows; ++i) {
    rows[i] = strip.rows[i];
    FERRULE_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      sums[i][j] = hn::Zero(Tag<Word>());
      prefetch(strip.out[i], column + j * lanes<Word>);
    }
  }
  for (const std::int64_t offset : strip.offsets) {
    add_outer_product<Arithmetic>(sums, panel, [&](int i) { return rows[i] + offset; });
    panel += panel_width<Word>;
  }
  store_strip(sums, strip.accumulate, [&](int i) { return strip.out[i] + column; });
}

/// Multiplies the windows at `rows` of an input tile by `columns` of the panels. `out(i)` is where
/// the sums of row i go, and `done(first, count)` is told of each strip of them.
template <typename Arithmetic, typename Word, typename Out, typename Done>
HWY_INLINE void multiply_windows(const Word* input_tile, std::span<const std::int32_t> rows,
                                 std::span<const std::int32_t> offsets, const Panels<Word>& panels,
                                 std::int64_t columns, bool accumulate, const Out& out,
                                 const Done& done) {
  constexpr std::int64_t width = panel_width<Word>;
  HWY_ALIGN Word unused[packed_row_bytes / sizeof(Word)] = {};
  GatheredStrip<Word> strip{{}, {}, offsets, accumulate};
  for (std::int64_t first = 0; first < std::ssize(rows); first += strip_rows) {
    const std::int64_t count = std::min<std::int64_t>(strip_rows, std::ssize(rows) - first);
    for (std::int64_t i = 0; i < strip_rows; ++i) {
      strip.rows[i] = input_tile + rows[first + std::min(i, count - 1)];
      strip.out[i] = i < count ? out(first + i) : unused;
    }
    const Word* panel = panels.data;
    for (std::int64_t column = 0; column < columns; column += width, panel += panels.stride) {
      if (columns - column > width / 2) {
        multiply_gathered<Arithmetic, panel_vectors>(strip, panel, column);
      } else {
        multiply_gathered<Arithmetic, panel_vectors / 2>(strip, panel, column);
      }
    }
    done(first, count);
  }
}

/// The offsets of a box's points in an input tile.
class TileOffsets {
 public:
  TileOffsets(const Four& size, const Four& steps) : count_(volume(size)) {
    list_offsets(size, steps, offsets_.data());
  }
  [[nodiscard]] std::span<const std::int32_t> list() const { return {offsets_.data(), count_}; }

 private:
  std::size_t count_;
  std::array<std::int32_t, largest_box> offsets_;
};

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
