// Thin GEMM: for matrices that are narrow, shallow or tiny, where GEMM's packing and its whole
// panels would take longer than the arithmetic. All is read in place but a transposed `b` and
// 16-bit floats.
#include <utility>

#include "base/cancellation.h"
#include "kernels/cpu/gemm/matmul.h"
#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/gemm/thin_gemm.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// Without them, the rows of `b` are padded to whole vectors.
constexpr bool has_masked_loads = HWY_TARGET <= HWY_AVX3;
constexpr int most_vectors = vector_registers == 32 ? 4 : 3;

template <typename T>
struct Matrices {
  T* data;
  TileStrides strides;
  std::int64_t item_stride;

  [[nodiscard]] Matrices from(std::int64_t item, std::int64_t row, std::int64_t column) const {
    return {data + item * item_stride + row * strides.row + column * strides.column, strides,
            item_stride};
  }
};

/// out = a @ b, or out += a @ b, for a few vectors of columns. Those of `b` and `out` are adjacent.
template <typename T>
struct PanelGemm {
  Matrices<const T> a;
  Matrices<const T> b;
  Matrices<T> out;
  std::int64_t items;
  TileSize size;
  std::int64_t depth;
  bool accumulate;
};

/// Takes so many rows from `a` and `out`, and moves those on.
template <int Height, int Vectors, typename T>
HWY_INLINE void multiply_rows(const PanelGemm<T>& panel, const T*& a, const T* b, T*& out) {
  const TileStrides strides = panel.a.strides;
  const std::int64_t tail = panel.size.columns - (Vectors - 1) * lanes<T>;
  const auto inside = hn::FirstN(Tag<T>(), tail);
  Vector<T> sums[Height][Vectors];
  FERRULE_UNROLL
  for (int i = 0; i < Height * Vectors; ++i) sums[i / Vectors][i % Vectors] = hn::Zero(Tag<T>());
  // The processor does not follow short rows that are read side by side.
  const T* ahead = a + 4 * Height * strides.row;
  const std::int64_t pace = strides.column == 1 ? Height : strides.column;
  const T* factors = a;
  for (std::int64_t k = panel.depth; k > 0; --k) {
    if constexpr (Height >= 4) prefetch(std::exchange(ahead, ahead + pace), 0);
    Vector<T> row[Vectors];
    FERRULE_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      row[j] = has_masked_loads && j == Vectors - 1
                   ? hn::MaskedLoad(inside, Tag<T>(), b + j * lanes<T>)
                   : load(b + j * lanes<T>);
    }
    FERRULE_UNROLL
    for (int i = 0; i < Height; ++i) {
      const Vector<T> factor = splat(factors[i * strides.row]);
      FERRULE_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] = hn::MulAdd(factor, row[j], sums[i][j]);
    }
    factors += strides.column, b += panel.b.strides.row;
  }
  if (panel.accumulate) {
    FERRULE_UNROLL
    for (int i = 0; i < Height; ++i) {
      FERRULE_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const T* const from = out + i * panel.out.strides.row + j * lanes<T>;
        sums[i][j] = hn::Add(j + 1 < Vectors ? load(from) : load_up_to(from, tail), sums[i][j]);
      }
    }
  }
  FERRULE_UNROLL
  for (int i = 0; i < Height; ++i, out += panel.out.strides.row) {
    FERRULE_UNROLL
    for (int j = 0; j + 1 < Vectors; ++j) store(sums[i][j], out + j * lanes<T>);
    T* const last = out + (Vectors - 1) * lanes<T>;
    if constexpr (has_masked_loads) {
      hn::BlendedStore(sums[i][Vectors - 1], inside, Tag<T>(), last);
    } else {
      store_up_to(sums[i][Vectors - 1], last, tail);
    }
  }
  a += Height * strides.row;
}

template <int Vectors, typename T>
HWY_NOINLINE void multiply_panel(const PanelGemm<T>& given) {
  constexpr int height = std::min(8, vector_registers * 3 / 4 / Vectors);
  static_assert(thin_strip_rows % height == 0);
  const PanelGemm<T> panel = given;
  for (std::int64_t item = 0; item < panel.items; ++item) {
    const T* a = panel.a.data + item * panel.a.item_stride;
    const T* const b = panel.b.data + item * panel.b.item_stride;
    T* out = panel.out.data + item * panel.out.item_stride;
    std::int64_t rows = panel.size.rows;
    for (; rows >= height; rows -= height) multiply_rows<height, Vectors>(panel, a, b, out);
    if (height > 4 && (rows & 4) != 0) multiply_rows<4, Vectors>(panel, a, b, out);
    if (Vectors == 1 && (rows & 3) == 3) {
      multiply_rows<3, 1>(panel, a, b, out);
      continue;
    }
    if ((rows & 2) != 0) multiply_rows<2, Vectors>(panel, a, b, out);
    if ((rows & 1) != 0) multiply_rows<1, Vectors>(panel, a, b, out);
  }
}

/// For any number of columns. A few rows at a time go over all of them.
template <typename T>
void multiply(const PanelGemm<T>& all) {
  constexpr std::int64_t width = most_vectors * lanes<T>;
  constexpr std::array by_vectors{&multiply_panel<1, T>, &multiply_panel<2, T>,
                                  &multiply_panel<3, T>, &multiply_panel<most_vectors, T>};
  const auto run = [&](const PanelGemm<T>& panel) {
    by_vectors[(panel.size.columns - 1) / lanes<T>](panel);
  };
  if (all.size.columns <= width) return run(all);
  for (std::int64_t item = 0; item < all.items; ++item) {
    for (std::int64_t row = 0; row < all.size.rows; row += thin_strip_rows) {
      for (std::int64_t column = 0; column < all.size.columns; column += width) {
        run({all.a.from(item, row, 0),
             all.b.from(item, 0, column),
             all.out.from(item, row, column),
             1,
             {std::min(thin_strip_rows, all.size.rows - row),
              std::min(width, all.size.columns - column)},
             all.depth,
             all.accumulate});
      }
    }
  }
}

/// Copies matrices to rows of whole vectors, in the type that they are multiplied in.
template <typename T>
Matrices<const Wide<T>> pack(Wide<T>* to, Matrices<const T> from, std::int64_t items,
                             TileSize size) {
  const std::int64_t width = round_up(size.columns, lanes<T>);
  const std::int64_t item_stride = from.item_stride == 0 ? 0 : size.rows * width;
  for (std::int64_t item = 0; item < (item_stride == 0 ? 1 : items); ++item) {
    const T* const data = from.data + item * from.item_stride;
    const Rows<Wide<T>> packed{to + item * item_stride, width};
    if (from.strides.column == 1 || size.count() > 64) {
      pack_columns<Widened<T>>(
          {data, from.strides.column, from.strides.row, size.columns, size.rows}, width,
          {packed.data, width, 0});
      continue;
    }
    for (std::int64_t row = 0; row < size.rows; ++row) {
      for (std::int64_t i = 0; !has_masked_loads && i < width; i += lanes<T>)
        store(hn::Zero(Tag<T>()), packed[row] + i);
      for (std::int64_t i = 0; i < size.columns; ++i)
        packed[row][i] =
            static_cast<Wide<T>>(data[row * from.strides.row + i * from.strides.column]);
    }
  }
  return {to, {width, 1}, item_stride};
}

template <typename T>
class ThinGemm {
  using Word = Wide<T>;
  /// Of each of the three parts of the workspace, without what packing may write past them.
  static constexpr std::int64_t room = 80 * kibibyte / sizeof(Word);
  static_assert(thin_block_bytes <= room * sizeof(Word) &&
                3 * room * sizeof(Word) + spare_rows * thin_row_bytes <= workspace_bytes);

 public:
  ThinGemm(const Matmul& matmul, const MatmulBlock& block)
      : matmul_(matmul),
        block_(block),
        a_{reinterpret_cast<const T*>(block.a), matmul.a, matmul.a_item_stride},
        b_{reinterpret_cast<const T*>(block.b), matmul.b, matmul.b_item_stride},
        width_(round_up(block.n, lanes<T>)),
        keeps_sums_(is_half_type<T> ? !matmul.keeps_float32 : matmul.out.column != 1) {
    if (block.n == 1) b_.strides.column = 1;
    packs_b_ =
        is_half_type<T> || b_.strides.column != 1 || (!has_masked_loads && width_ != block.n);
  }

  void run() const {
    // The lines of a transposed `a` that lie far apart must stay for the next rows.
    const std::int64_t deepest = a_.strides.column > 128 ? 64 : 512;
    const std::int64_t height = is_half_type<T> ? round_up(block_.m, lanes<T>) : 1;
    const std::int64_t fitting = round_down(room / std::max(width_, height), lanes<T>);
    const std::int64_t step = equal_piece(block_.k, std::min(deepest, fitting), lanes<T>);
    // Packed items are multiplied while they are in the first cache.
    const std::int64_t packed = std::max(
        {std::min(step, block_.k) * width_, height * step, keeps_sums_ ? block_.m * width_ : 0});
    const std::int64_t group =
        packs_b_ || keeps_sums_ ? std::max<std::int64_t>(1, 2048 / packed) : block_.items;
    for (std::int64_t item = 0; item < block_.items; item += group)
      multiply_items(item, std::min(group, block_.items - item), step);
  }

 private:
  void multiply_items(std::int64_t first, std::int64_t items, std::int64_t step) const {
    auto* const workspace = reinterpret_cast<Word*>(thread_workspace());
    const std::int64_t result = matmul_.m * matmul_.n;
    PanelGemm<Word> panel{.a = {},
                          .b = {},
                          .out = {workspace, {width_, 1}, block_.m * width_},
                          .items = items,
                          .size = {block_.m, block_.n},
                          .depth = 0,
                          .accumulate = false};
    if (!keeps_sums_)
      panel.out = {reinterpret_cast<Word*>(block_.out) + first * result, matmul_.out, result};
    for (std::int64_t k = 0; k < block_.k; k += step) {
      if (k > 0) cancellation_point();
      panel.depth = std::min(step, block_.k - k);
      panel.accumulate = k > 0;

      if constexpr (is_half_type<T>) {
        panel.a = widened(workspace + room, a_.from(first, 0, k), items, {block_.m, panel.depth});
      } else {
        panel.a = a_.from(first, 0, k);
        panel.b = b_.from(first, k, 0);
      }
      if (packs_b_)
        panel.b = pack(workspace + 2 * room, b_.from(first, k, 0), items, {panel.depth, block_.n});
      multiply(panel);
    }
    for (std::int64_t item = 0; keeps_sums_ && item < items; ++item) {
      const Rows<const Word> sums{panel.out.from(item, 0, 0).data, width_};
      T* const out = reinterpret_cast<T*>(block_.out) + (first + item) * result;
      if constexpr (is_half_type<T>) {
        for (std::int64_t row = 0; row < block_.m; ++row)
          convert_run(sums[row], out + row * matmul_.out.row, block_.n);
      } else {
        cpu::copy_tile(reinterpret_cast<std::byte*>(out), matmul_.out,
                       reinterpret_cast<const std::byte*>(sums.data), {width_, 1}, panel.size,
                       sizeof(T));
      }
    }
  }

  /// In the order that it has.
  static Matrices<const Word> widened(Word* to, Matrices<const T> from, std::int64_t items,
                                      TileSize size) {
    if (from.strides.column == 1) return pack(to, from, items, size);
    from.strides = {from.strides.column, 1};
    Matrices<const Word> packed = pack(to, from, items, {size.columns, size.rows});
    packed.strides = {1, packed.strides.row};
    return packed;
  }

  const Matmul& matmul_;
  const MatmulBlock& block_;
  Matrices<const T> a_;
  Matrices<const T> b_;
  std::int64_t width_;
  bool keeps_sums_;  ///< In the workspace, from where they are rounded or transposed.
  bool packs_b_;
};

}  // namespace

void thin_gemm(const Matmul& matmul, const MatmulBlock& block) {
  visit_real(matmul.dtype,
             [&]<typename T>(std::type_identity<T>) { ThinGemm<T>(matmul, block).run(); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(thin_gemm);
#endif
