// Many rounded rows of x times quantized weights.
//
// A stretch of the weights is transposed into a panel, where a lane is one of their rows, so that
// no sum crosses lanes. Strips of x pass over it. A group's sums are exact, and are then scaled and
// added up as floats.
#include "base/cancellation.h"
#include "kernels/cpu/gemm/amx.h"
#include "kernels/cpu/quantized/integer_matmul.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/quantized/integer_gemm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/quantized/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// Rounded rows, from some group on.
struct Planes {
  Rows<const std::byte> words;  ///< Two for each row.
  Rows<const float> floats;     ///< The same.

  [[nodiscard]] HWY_INLINE Words word(std::int64_t plane, std::int64_t quad) const {
    std::uint32_t value = 0;
    std::memcpy(&value, words[plane] + 4 * quad, sizeof value);
    return splat(value);
  }
  [[nodiscard]] HWY_INLINE Planes from(std::int64_t row, std::int64_t groups,
                                       std::int64_t group_size) const {
    return {words.from(2 * row, groups * group_size), floats.from(2 * row, groups)};
  }
  /// Adds the product of a row's first group, given the sum of its integers' products.
  [[nodiscard]] HWY_INLINE Floats add_group(std::int64_t row, Words sum, const Factors& factors,
                                            Floats total) const {
    return hn::MulAdd(to_floats(sum) * factors.scale, splat(*floats[2 * row]),
                      hn::MulAdd(factors.bias, splat(*floats[2 * row + 1]), total));
  }
};

struct Product {
  const QuantizedMatmulShape& shape;
  Planes x;
  std::int64_t rows;
  WeightParts weights;
  std::int64_t columns;
  ResultRows out;
};

constexpr int panel_vectors = vector_registers / 8;
constexpr std::int64_t panel_columns = panel_vectors * side;
constexpr int strip_rows = vector_registers == 32 ? 6 : 4;

/// A stretch of the weights, and the totals of all rows with them.
struct Panel {
  Words quads[side * 128 / 4][panel_vectors];
  Factors factors[side][panel_vectors];
  Floats totals[most_rounded_rows][panel_vectors];
  std::int64_t groups;
  std::int64_t group_size;
};
static_assert(sizeof(Panel) <= workspace_bytes);

HWY_NOINLINE void copy_square(const PartRows& part, std::int64_t offset, Words (&to)[side]) {
  for (Words& row : to) {
    const std::byte* from = part.data + std::min(offset, part.size);
    row = words_of(load_lanes(Tag<std::uint8_t>(), reinterpret_cast<const std::uint8_t*>(from),
                              part.size - offset));
    offset += part.stride;
  }
}

/// A vector of each of `side` rows. Near the end of the array they are a copy, in `spare`.
HWY_INLINE Rows<const std::byte> square_at(const PartRows& part, std::int64_t row,
                                           std::int64_t byte, Words (&spare)[side]) {
  const std::int64_t offset = row * part.stride + byte;
  if (HWY_LIKELY(offset + (side - 1) * part.stride + vector_bytes <= part.size))
    return {part.data + offset, part.stride};
  copy_square(part, offset, spare);
  return {reinterpret_cast<const std::byte*>(spare), vector_bytes};
}

/// Fills one vector of the panel's factors.
HWY_NOINLINE void pack_factors(const Product& product, std::int64_t row, std::int64_t group,
                               int vector, Panel& panel) {
  const QuantizedFormat format = product.shape.format;
  const std::int64_t byte = format.has_biases() ? 2 * group : group;
  Words spares[2][side];
  const Rows<const std::byte> scales = square_at(product.weights.scales, row, byte, spares[0]);
  const Rows<const std::byte> biases = square_at(product.weights.biases, row, byte, spares[1]);
  const auto halves = [](const std::byte* from) HWY_ATTR {
    return hn::PromoteTo(word_tag,
                         hn::LoadU(half_tag, reinterpret_cast<const std::uint16_t*>(from)));
  };
  Words square[side];
  FERRULE_UNROLL
  for (int i = 0; i < side; ++i) {
    square[i] = format.has_biases() ? halves(scales[i]) | hn::ShiftLeft<16>(halves(biases[i]))
                                    : widened_bytes(scales[i]);
  }
  transpose(square);
  const auto value = [&](Words low) HWY_ATTR {
    return product.shape.dtype == Dtype::Float16 ? widen<Float16>(hn::TruncateTo(half_tag, low))
                                                 : as_floats(hn::ShiftLeft<16>(low));
  };
  for (std::int64_t i = 0; i < panel.groups; ++i) {
    panel.factors[i][vector] =
        format.has_biases()
            ? affine_factors(format.bits, value(square[i]), value(hn::ShiftRight<16>(square[i])))
            : e2m1_factors(format.coding, square[i]);
  }
}

/// Fills one vector of the panel's quads, which may run on into the next groups.
template <typename Quads>
HWY_NOINLINE void pack_quads(const Quads& quads, const Product& product, std::int64_t row,
                             std::int64_t group, int vector, Panel& panel) {
  std::int64_t byte = group * panel.group_size * product.shape.format.bits / 8;
  for (std::int64_t done = 0; done < panel.groups * panel.group_size / 4;
       done += side * Quads::per_word, byte += quads.bytes) {
    Words spare[side];
    const Rows<const std::byte> rows = square_at(product.weights.codes, row, byte, spare);
    Words square[side];
    FERRULE_UNROLL
    for (int i = 0; i < side; ++i) square[i] = quads.read(rows[i]);
    transpose(square);
    FERRULE_UNROLL
    for (int i = 0; i < side; ++i) {
      FERRULE_UNROLL
      for (int j = 0; j < Quads::per_word; ++j)
        panel.quads[done + i * Quads::per_word + j][vector] = Quads::quad(square[i], j);
    }
  }
}

void pack(const Product& product, std::int64_t column, std::int64_t group, Panel& panel) {
  const WeightParts& weights = product.weights;
  for (int vector = 0; vector < panel_vectors; ++vector) {
    const std::int64_t row = column + vector * side;
    for (std::int64_t next = row + panel_columns; next < row + panel_columns + side; ++next) {
      const std::int64_t at =
          next * weights.scales.stride + group * (product.shape.format.has_biases() ? 2 : 1);
      prefetch<2>(weights.scales.data, at);
      prefetch<2>(weights.biases.data, at);
    }
    pack_factors(product, row, group, vector, panel);
    visit_quads(product.shape.format, [&](const auto& quads) HWY_ATTR {
      pack_quads(quads, product, row, group, vector, panel);
    });
  }
}

/// The codes of the next panels, which are prefetched evenly while these are multiplied.
struct Upcoming {
  const std::byte* codes;
  std::int64_t offset;
  std::int64_t step;  ///< For each quad of each strip.

  HWY_INLINE void advance_by_half() {
    prefetch<2>(codes, offset);
    prefetch<2>(codes, offset + step / 4);
    offset += step / 2;
  }
};

template <typename Dot, int Plane, int Height>
HWY_INLINE void add_plane(const Planes& x, const Words (*quads)[panel_vectors], std::int64_t count,
                          Words (&sums)[Height][panel_vectors], Upcoming& upcoming) {
  for (std::int64_t quad = 0; quad < count; ++quad) {
    upcoming.advance_by_half();
    Words operands[panel_vectors];
    FERRULE_UNROLL
    for (int j = 0; j < panel_vectors; ++j)
      operands[j] = Dot::template operand<Plane>(quads[quad][j]);
    FERRULE_UNROLL
    for (int i = 0; i < Height; ++i) {
      const Words word = x.word(2 * i + Plane, quad);
      FERRULE_UNROLL
      for (int j = 0; j < panel_vectors; ++j)
        sums[i][j] = Dot::add_product(word, operands[j], sums[i][j]);
    }
  }
}

template <int Height, typename Body>
HWY_INLINE void for_each_sum(const Body& body) {
  FERRULE_UNROLL
  for (int i = 0; i < Height; ++i) {
    FERRULE_UNROLL
    for (int j = 0; j < panel_vectors; ++j) body(i, j);
  }
}

/// For up to `Height` of the rows from `row` on.
template <typename Dot, int Height = strip_rows>
HWY_NOINLINE void multiply_strip(Planes x, std::int64_t row, std::int64_t rows, Panel& panel,
                                 Upcoming& shared) {
  if constexpr (Height > 1) {
    if (rows < Height) return multiply_strip<Dot, Height - 1>(x, row, rows, panel, shared);
  }
  Upcoming upcoming = shared;
  const std::int64_t count = panel.group_size / 4;
  for (std::int64_t group = 0; group < panel.groups; ++group, x = x.from(0, 1, 4 * count)) {
    Words sums[Height][panel_vectors];
    for_each_sum<Height>([&](int i, int j)
                             HWY_ATTR FERRULE_INLINE_LAMBDA { sums[i][j] = splat(0U); });
    add_plane<Dot, 0>(x, panel.quads + group * count, count, sums, upcoming);
    for_each_sum<Height>([&](int i, int j) HWY_ATTR FERRULE_INLINE_LAMBDA {
      sums[i][j] = Dot::carried(sums[i][j]);
    });
    add_plane<Dot, 1>(x, panel.quads + group * count, count, sums, upcoming);
    for_each_sum<Height>([&](int i, int j) HWY_ATTR FERRULE_INLINE_LAMBDA {
      Floats& total = panel.totals[row + i][j];
      total = x.add_group(i, sums[i][j], panel.factors[group][j], total);
    });
  }
  shared.offset = upcoming.offset;
}

#if HWY_TARGET <= HWY_AVX3 && defined(__linux__)
/// The matrix units make one group's sums while those of the one before are scaled.
HWY_NOINLINE void multiply_tiles(Planes x, std::int64_t row, std::int64_t rows, Panel& panel,
                                 Upcoming& upcoming) {
  static_assert(2 * rounded_strip == Amx::tile && panel_vectors == 4);
  const std::int64_t count = panel.group_size / 4;
  Words sums[2][Amx::tile][panel_vectors];
  const auto start = [&](std::int64_t group) {
    Amx::multiply_bytes(x.words[0] + group * panel.group_size, x.words.stride,
                        panel.quads + group * count, panel.group_size, sums[group % 2]);
  };
  start(0);
  for (std::int64_t group = 0; group < panel.groups; ++group, ++x.floats.data) {
    if (group + 1 < panel.groups) start(group + 1);
    for (std::int64_t i = 0; i < 2 * count; ++i) upcoming.advance_by_half();
    for (std::int64_t i = 0; i < std::min(rows, rounded_strip); ++i) {
      const auto* planes = sums[group % 2] + 2 * i;
      FERRULE_UNROLL
      for (int j = 0; j < panel_vectors; ++j) {
        Floats& total = panel.totals[row + i][j];
        total = x.add_group(i, ByteDot::carried(planes[0][j]) + planes[1][j],
                            panel.factors[group][j], total);
      }
    }
  }
}
#endif

using StripKernel = void (*)(Planes x, std::int64_t row, std::int64_t rows, Panel& panel,
                             Upcoming& upcoming);

void multiply(const Product& product, StripKernel kernel, std::int64_t height) {
  const QuantizedFormat format = product.shape.format;
  const std::int64_t groups = product.shape.groups();
  const PartRows& codes = product.weights.codes;
  auto& panel = *reinterpret_cast<Panel*>(thread_workspace());
  panel.group_size = format.group_size;
  for (std::int64_t column = 0; column < product.columns; column += panel_columns) {
    Upcoming upcoming{
        codes.data, (column + panel_columns) * codes.stride,
        2 * ceil_div(panel_columns * format.bits / 4, ceil_div(product.rows, height))};
    std::fill_n(reinterpret_cast<float*>(panel.totals), product.rows * panel_columns, 0.0F);
    for (std::int64_t group = 0; group < groups; group += side) {
      cancellation_point();
      panel.groups = std::min(side, groups - group);
      pack(product, column, group, panel);
      for (std::int64_t row = 0; row < product.rows; row += height)
        kernel(product.x.from(row, group, format.group_size), row, product.rows - row, panel,
               upcoming);
    }
    for (std::int64_t row = 0; row < product.rows; ++row) {
      for (std::int64_t j = 0, at = column; j < panel_vectors && at < product.columns;
           ++j, at += side) {
        store_results(panel.totals[row][j], product.shape.dtype, product.out.data,
                      row * product.out.stride + at, product.columns - at);
      }
    }
  }
}

}  // namespace

std::int64_t rows_for_integers(const QuantizedMatmulShape& shape) {
  if (!is_half(shape.dtype) || !shape.format.has_scales() || shape.format.coding == Coding::Mxfp8 ||
      !(HWY_ARCH_X86 || has_byte_dot()))
    return 0;
  // For more rows, the matrix units are quicker on dequantized weights.
  if (shape.dtype == Dtype::BFloat16 && has_amx()) return 64;
  return most_rounded_rows;
}

void integer_gemm(const QuantizedMatmulShape& shape, const std::byte* rounded, std::int64_t count,
                  const QuantizedRows& rows, ResultRows out) {
  const RoundedLayout layout(shape);
  const Planes x{
      {rounded, layout.plane_bytes},
      {reinterpret_cast<const float*>(rounded + layout.floats_at), layout.plane_bytes / 4}};
  const Product product{shape, x, count, WeightParts(shape, rows), rows.count, out};
#if HWY_TARGET <= HWY_AVX3 && defined(__linux__)
  // On Sapphire Rapids that is 1.1 to 1.5 times as fast as VNNI, and slower for half a tile.
  if (count >= rounded_strip && has_amx()) {
    const Amx tiles(std::min(shape.format.group_size, 64));
    return multiply(product, multiply_tiles, rounded_strip);
  }
#endif
  visit_dot([&]<typename Dot>(Dot) { multiply(product, multiply_strip<Dot>, strip_rows); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(rows_for_integers);
FERRULE_DISPATCH(integer_gemm);
#endif
