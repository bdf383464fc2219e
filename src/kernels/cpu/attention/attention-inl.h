// What attention's kernels share: masks, and a block of columns with one to a lane.
#if defined(FERRULE_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_ATTENTION_INL_H
#undef FERRULE_CPU_ATTENTION_INL_H
#else
#define FERRULE_CPU_ATTENTION_INL_H
#endif

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/gemm/panel-inl.h"
#include "kernels/cpu/simd/math-inl.h"
#include "kernels/launches/attention.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

/// out = a @ b or out += a @ b, where the rows of `b` and `out` are multiples of `block_columns`.
inline void multiply(StripGemm<float> whole, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t column = 0; column < columns; column += panel_width<float>) {
    for (std::int64_t row = 0; row < rows; row += strip_rows) {
      StripGemm<float> strip = whole;
      strip.a += row * whole.a_strides.row;
      strip.b = whole.b.from(0, column);
      strip.out = whole.out.from(row, column);
      multiply_strip<MultiplyAdd>(strip, std::min<std::int64_t>(strip_rows, rows - row),
                                  columns - column);
    }
  }
}

inline void transpose(Rows<float> to, Rows<const float> from, TileSize size) {
  copy_tile(reinterpret_cast<std::byte*>(to.data), {to.stride, 1},
            reinterpret_cast<const std::byte*>(from.data), {1, from.stride}, size, sizeof(float));
}

/// Some rows of a group's keys or values. If they are not floats, they are converted into `room`.
template <typename T>
Rows<const float> as_floats(Rows<const T> rows, TileSize size, [[maybe_unused]] float* room) {
  if constexpr (std::is_same_v<T, float>) {
    return rows;
  } else {
    for (std::int64_t i = 0; i < size.rows; ++i)
      convert_run(rows[i], room + i * size.columns, size.columns);
    return {room, size.columns};
  }
}

template <typename T>
Rows<const T> rows_of_group(const AttentionJob& job, const std::byte* array,
                            const AttentionLayout::Steps& steps, std::int64_t group) {
  const std::int64_t heads = job.plan.shape.key_heads;
  return {reinterpret_cast<const T*>(array) + group / heads * steps[0] + group % heads * steps[1],
          steps[2]};
}

/// Applies the mask array to a column's scores for `count` keys from `first` on.
template <typename T>
void apply_mask(const AttentionJob& job, const Column& column, std::int64_t first,
                std::int64_t count, Rows<float> scores) {
  const std::int64_t step = job.plan.layout.mask[3];
  const std::int64_t start = column.mask + first * step;
  if (job.plan.shape.mask == MaskKind::Boolean) {
    for (std::int64_t key = 0; key < count; ++key) {
      if (job.mask[start + key * step] == std::byte{0}) *scores[key] = -infinity;
    }
  } else if (job.plan.shape.mask == MaskKind::Additive) {
    const T* addends = reinterpret_cast<const T*>(job.mask) + start;
    for (std::int64_t key = 0; key < count; ++key)
      *scores[key] += static_cast<float>(addends[key * step]);
  }
}

struct KeyRange {
  std::int64_t first;
  std::int64_t count;
};

/// Some columns of a block, and how many of a range of keys any of them sees.
struct Panel {
  std::int64_t first;
  std::int64_t count;
  std::int64_t keys;
};

template <typename T>
class Columns {
 public:
  Columns(const AttentionJob& job, std::int64_t group, std::int64_t first)
      : job_(job), count_(std::min(block_columns, job.plan.columns() - first)) {
    for (std::int64_t c = 0; c < count_; ++c)
      columns_[c] = locate_column(job.plan, group, first + c);
  }

  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] const Column& operator[](std::int64_t c) const { return columns_[c]; }
  /// As many as any of them sees.
  [[nodiscard]] std::int64_t keys() const { return columns_[count_ - 1].keys; }

  /// Leaves out the panels that see none of the keys. Later ones see at least as many.
  template <typename Visit>
  HWY_INLINE void for_each_panel(KeyRange range, const Visit& visit) const {
    for (std::int64_t first = 0; first < count_; first += panel_width<float>) {
      const std::int64_t end = std::min(first + panel_width<float>, count_);
      const std::int64_t seen = std::min(columns_[end - 1].keys - range.first, range.count);
      if (seen > 0) visit(Panel{first, end - first, seen});
    }
  }

  /// Multiplies each key by the lanes of `transposed` whose panel sees it.
  void multiply_keys(Rows<const float> keys, KeyRange range, const float* transposed,
                     std::int64_t size, float* products) const {
    for_each_panel(range, [&](Panel panel) HWY_ATTR {
      multiply({keys.data,
                {keys.stride, 1},
                {transposed + panel.first, block_columns},
                size,
                {products + panel.first, block_columns},
                false},
               panel.keys, panel.count);
    });
  }

  /// Adds to each lane of `sums` the keys that its panel sees, times its weights for them.
  void add_keys(Rows<const float> keys, KeyRange range, const float* weights, std::int64_t size,
                float* sums) const {
    for_each_panel(range, [&](Panel panel) HWY_ATTR {
      multiply({keys.data,
                {1, keys.stride},
                {weights + panel.first, block_columns},
                panel.keys,
                {sums + panel.first, block_columns},
                true},
               size, panel.count);
    });
  }

  /// Each column's `size` features, times `factor`, go to a row of `rows` and a lane of the other.
  void read(const std::byte* array, std::int64_t Column::*offset, std::int64_t size, float factor,
            Rows<float> rows, float* transposed) const {
    std::fill(rows[0], rows[block_columns], 0.0F);
    for (std::int64_t c = 0; c < count_; ++c) {
      const T* from = reinterpret_cast<const T*>(array) + columns_[c].*offset;
      for (std::int64_t i = 0; i < size; i += lanes<float>)
        store(hn::Mul(load_up_to(from + i, size - i), splat(factor)), rows[c] + i);
    }
    transpose({transposed, block_columns}, rows, {size, block_columns});
  }

  /// Stores each lane of `transposed` over its divisor, or zeros if that is 0, by way of `room`.
  void write(const float* transposed, std::int64_t size, const float* divisors, float* room) const {
    const Rows<float> rows{room, round_up(size, 16)};
    transpose(rows, {transposed, block_columns}, {block_columns, size});
    for (std::int64_t c = 0; c < count_; ++c) {
      T* out = reinterpret_cast<T*>(job_.out) + columns_[c].out;
      for (std::int64_t i = 0; i < size; i += lanes<float>)
        store_up_to(divisors[c] == 0 ? splat(0.0F) : hn::Div(load(rows[c] + i), splat(divisors[c])),
                    out + i, size - i);
    }
  }

  /// The largest score and the total weight before any key: those of the sink, if there is one.
  void start(float* maxima, float* weights) const {
    // Unlike -infinity, this can be subtracted from a masked score.
    std::fill_n(maxima, block_columns, std::numeric_limits<float>::lowest());
    std::fill_n(weights, block_columns, 0.0F);
    for (std::int64_t c = 0; job_.sinks != nullptr && c < count_; ++c) {
      if (job_.sinks[columns_[c].head] == -infinity) continue;
      maxima[c] = job_.sinks[columns_[c].head];
      weights[c] = 1;
    }
  }

  void mask(float* block, std::int64_t first, std::int64_t taken) const {
    const MaskKind kind = job_.plan.shape.mask;
    if (kind == MaskKind::None || (job_.mask == nullptr && first + taken <= columns_[0].keys)) {
      return;
    }
    const std::int64_t step = job_.plan.layout.mask[3];
    if (kind == MaskKind::Causal) return mask_causally(block, first, taken);
    if (job_.plan.layout.mask[2] == 0 &&
        (job_.plan.layout.mask[1] == 0 || job_.plan.sharing() == 1))
      return mask_whole_keys(block, columns_[0].mask + first * step, taken);
    for (std::int64_t c = 0; c < count_; ++c)
      apply_mask<T>(job_, columns_[c], first, taken, {block + c, block_columns});
  }

 private:
  /// Later columns see more, so a key is hidden from a run of the first ones. A panel that it is
  /// wholly hidden from is never read.
  void mask_causally(float* block, std::int64_t first, std::int64_t taken) const {
    std::int64_t hidden = 0;
    for (std::int64_t key = 0; key < taken; ++key, block += block_columns) {
      while (hidden < count_ && columns_[hidden].keys <= first + key) ++hidden;
      for (std::int64_t c = round_down(hidden, panel_width<float>); c < hidden; c += lanes<float>) {
        const auto is_hidden = hn::FirstN(float_tag, std::min(hidden - c, lanes<float>));
        store(hn::IfThenElse(is_hidden, splat(-infinity), load(block + c)), block + c);
      }
    }
  }

  /// For a mask that is the same for all columns, as one of padding is.
  void mask_whole_keys(float* block, std::int64_t at, std::int64_t taken) const {
    for (std::int64_t key = 0; key < taken;
         ++key, block += block_columns, at += job_.plan.layout.mask[3]) {
      if (job_.plan.shape.mask == MaskKind::Boolean) {
        if (job_.mask[at] == std::byte{0}) std::fill_n(block, count_, -infinity);
        continue;
      }
      const Floats addend = splat(static_cast<float>(reinterpret_cast<const T*>(job_.mask)[at]));
      for (std::int64_t c = 0; c < count_; c += lanes<float>)
        store(hn::Add(load(block + c), addend), block + c);
    }
  }

  const AttentionJob& job_;
  std::int64_t count_;
  std::array<Column, block_columns> columns_;
};

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
