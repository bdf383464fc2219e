// What attention's kernels share: a block of columns with one to a lane.
#if defined(FERRULE_CPU_ATTENTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_ATTENTION_INL_H
#undef FERRULE_CPU_ATTENTION_INL_H
#else
#define FERRULE_CPU_ATTENTION_INL_H
#endif

#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/gemm/packing-inl.h"
#include "kernels/cpu/gemm/panel-inl.h"
#include "kernels/cpu/simd/math-inl.h"
#include "kernels/launches/attention.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

/// out = a @ b or out += a @ b, where the rows of `b` and `out` are multiples of `block_columns`.
template <typename Arithmetic = MultiplyAdd>
void multiply(StripGemm<float> whole, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t column = 0; column < columns; column += panel_width<float>) {
    for (std::int64_t row = 0; row < rows; row += strip_rows) {
      StripGemm<float> strip = whole;
      strip.a += row * whole.a_strides.row;
      strip.b = whole.b.from(0, column);
      strip.out = whole.out.from(row, column);
      multiply_strip<Arithmetic>(strip, std::min<std::int64_t>(strip_rows, rows - row),
                                 columns - column);
    }
  }
}

// Where the processor multiplies *pairs* of bfloat16, which is twice as fast, a float may hold one.
#if HWY_TARGET <= HWY_AVX3
using PairArithmetic = Paired;
inline bool multiplies_pairs() { return __builtin_cpu_supports("avx512bf16"); }
#else
using PairArithmetic = MultiplyAdd;
constexpr bool multiplies_pairs() { return false; }
#endif

/// Whether the rows of q, k, v and the cotangent are multiplied as they are stored.
template <typename T>
bool takes_pairs(const AttentionPlan& plan) {
  return std::is_same_v<T, BFloat16> && multiplies_pairs() &&
         (plan.shape.key_size | plan.shape.value_size | plan.layout.k[2] | plan.layout.v[2]) % 2 ==
             0;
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

/// The largest score until there is one. Unlike -infinity, it can be subtracted from that.
inline constexpr float no_score = std::numeric_limits<float>::lowest();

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
    keys_ = reach();
    // A mask tends to hide the first keys or the last.
    constexpr std::int64_t step = 32;
    const auto next = [&] { return std::min(step, keys_.count); };
    while (keys_.count > 0 && skips({keys_.end() - next(), next()})) keys_.count -= next();
    while (keys_.count > 0 && skips({keys_.first, next()}))
      keys_ = {keys_.first + next(), keys_.count - next()};
  }

  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] const Column& operator[](std::int64_t c) const { return columns_[c]; }
  /// Those that any of them may see.
  [[nodiscard]] KeyRange keys() const { return keys_; }

  /// Whether these keys are left out for now. See Note [Skipping blocks].
  bool skips(KeyRange range) {
    if (!may_skip_) return false;
    const float ceiling = score_ceiling(job_, all(), range);
    if (!(ceiling < hidden_score)) return false;
    // A literal row of minus infinities has weights of NaN.
    skipped_ = std::max({skipped_, ceiling, job_.plan.shape.score.is_literal ? no_score : ceiling});
    return true;
  }

  /// Given the columns' largest scores: whether the keys that were left out matter after all. They
  /// are then no longer left out.
  bool takes_back_skipped(const float* maxima) {
    const auto is_far_above = [&](float top) { return top > skipped_ + negligible_gap; };
    if (skipped_ == -infinity || std::all_of(maxima, maxima + count_, is_far_above)) return false;
    may_skip_ = false;
    skipped_ = -infinity;
    keys_ = reach();
    return true;
  }

  /// Leaves out the panels that see none of the keys. Later ones see at least as many.
  template <typename Visit>
  HWY_INLINE void for_each_panel(KeyRange range, const Visit& visit) const {
    for (std::int64_t first = 0; first < count_; first += panel_width<float>) {
      const std::int64_t end = std::min(first + panel_width<float>, count_);
      const std::int64_t seen = std::min(columns_[end - 1].end_key - range.first, range.count);
      if (seen > 0) visit(Panel{first, end - first, seen});
    }
  }

  /// Multiplies each key of the range by the lanes of `transposed` whose panel sees it.
  /// `as_floats()` gives the same keys, unless they are taken in pairs.
  template <typename AsFloats>
  void multiply_keys(Rows<const T> stored, const AsFloats& as_floats, KeyRange range,
                     const float* transposed, std::int64_t size, float* products) const {
    const Rows<const float> keys =
        takes_pairs_ ? Rows{reinterpret_cast<const float*>(stored.data), stored.stride / 2}
                     : as_floats();
    for_each_panel(range, [&](Panel panel) HWY_ATTR {
      (takes_pairs_ ? multiply<PairArithmetic>
                    : multiply<>)({keys.data,
                                   {keys.stride, 1},
                                   {transposed + panel.first, block_columns},
                                   takes_pairs_ ? size / 2 : size,
                                   {products + panel.first, block_columns},
                                   false},
                                  panel.keys, panel.count);
    });
  }

  /// Adds to each lane of `sums` the keys that its panel sees, times its weights for them.
  template <typename Arithmetic = MultiplyAdd>
  void add_keys(Rows<const float> keys, KeyRange range, const float* weights, std::int64_t size,
                float* sums) const {
    for_each_panel(range, [&](Panel panel) HWY_ATTR {
      multiply<Arithmetic>({keys.data,
                            {1, keys.stride},
                            {weights + panel.first, block_columns},
                            panel.keys,
                            {sums + panel.first, block_columns},
                            true},
                           size, panel.count);
    });
  }

  /// Each column's `size` features, times `factor`, go to a row of `rows` and a lane of the other.
  /// Pairs go to that lane as they are.
  void read(const std::byte* array, std::int64_t Column::*offset, std::int64_t size, float factor,
            Rows<float> rows, float* transposed) const {
    std::fill(rows[0], rows[block_columns], 0.0F);
    for (std::int64_t c = 0; c < count_; ++c) {
      const T* from = reinterpret_cast<const T*>(array) + columns_[c].*offset;
      for (std::int64_t i = 0; i < size; i += lanes<float>)
        store(hn::Mul(load_up_to(from + i, size - i), splat(factor)), rows[c] + i);
    }
    if (!takes_pairs_) return transpose({transposed, block_columns}, rows, {size, block_columns});
    std::fill_n(transposed, size / 2 * block_columns, 0.0F);
    for (std::int64_t c = 0; c < count_; ++c) {
      const T* from = reinterpret_cast<const T*>(array) + columns_[c].*offset;
      for (std::int64_t i = 0; i < size / 2; ++i)
        std::memcpy(transposed + i * block_columns + c, static_cast<const void*>(from + 2 * i),
                    sizeof(float));
    }
  }

  /// Stores each lane of `transposed` over its divisor, by way of `room`. A divisor of 0 gives
  /// zeros, unless the attention is literal.
  void write(const float* transposed, std::int64_t size, const float* divisors, float* room) const {
    const Rows<float> rows{room, round_up(size, 16)};
    transpose(rows, {transposed, block_columns}, {block_columns, size});
    for (std::int64_t c = 0; c < count_; ++c) {
      T* out = reinterpret_cast<T*>(job_.out) + columns_[c].out;
      const bool is_empty = divisors[c] == 0 && !job_.plan.shape.score.is_literal;
      for (std::int64_t i = 0; i < size; i += lanes<float>)
        store_up_to(is_empty ? splat(0.0F) : hn::Div(load(rows[c] + i), splat(divisors[c])),
                    out + i, size - i);
    }
  }

  /// The largest score and the total weight before any key: those of the sink, if there is one.
  void start(float* maxima, float* weights) const {
    std::fill_n(maxima, block_columns, no_score);
    std::fill_n(weights, block_columns, 0.0F);
    for (std::int64_t c = 0; job_.sinks != nullptr && c < count_; ++c) {
      if (job_.sinks[columns_[c].head] == -infinity) continue;
      maxima[c] = job_.sinks[columns_[c].head];
      weights[c] = 1;
    }
  }

  /// Takes a block's scores through the steps, and hides the keys that are out of reach.
  void finish_scores(float* block, KeyRange range, Slopes slopes = {}) const {
    for (std::int64_t i = 0; takes_pairs_ && i < range.count * block_columns; i += lanes<float>)
      store(hn::Mul(load(block + i), splat(job_.plan.shape.score.scale)), block + i);
    if (!job_.plan.shape.score.steps.empty())
      take_steps_in_block(job_, all(), range, block, slopes);
    if (range.end() > columns_[0].end_key) hide_later_keys(block, range);
    if (range.first < columns_[count_ - 1].first_key) hide_earlier_keys(block, range);
  }

 private:
  [[nodiscard]] std::span<const Column> all() const { return std::span(columns_).first(count_); }
  [[nodiscard]] KeyRange reach() const {
    return {columns_[0].first_key, columns_[count_ - 1].end_key - columns_[0].first_key};
  }

  /// Later columns reach further, so a key is hidden from a run of the first ones. A panel that it
  /// is wholly hidden from is never read.
  void hide_later_keys(float* block, KeyRange range) const {
    std::int64_t hidden = 0;
    for (std::int64_t key = range.first; key < range.end(); ++key, block += block_columns) {
      while (hidden < count_ && columns_[hidden].end_key <= key) ++hidden;
      for (std::int64_t c = round_down(hidden, panel_width<float>); c < hidden; c += lanes<float>) {
        const auto is_hidden = hn::FirstN(float_tag, std::min(hidden - c, lanes<float>));
        store(hn::IfThenElse(is_hidden, splat(-infinity), load(block + c)), block + c);
      }
    }
  }

  void hide_earlier_keys(float* block, KeyRange range) const {
    std::int64_t seeing = 0;
    for (std::int64_t key = range.first; key < range.end(); ++key, block += block_columns) {
      while (seeing < count_ && columns_[seeing].first_key <= key) ++seeing;
      std::fill(block + seeing, block + count_, -infinity);
    }
  }

  const AttentionJob& job_;
  std::int64_t count_;
  std::array<Column, block_columns> columns_;
  KeyRange keys_{};
  bool takes_pairs_ = takes_pairs<T>(job_.plan);
  bool may_skip_ = job_.may_skip;
  float skipped_ = -infinity;  ///< The highest ceiling of what was left out.
};

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
