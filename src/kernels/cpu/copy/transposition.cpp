#include "kernels/cpu/copy/transposition.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/copy/transposition.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/copy/copy-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

template <int Count, bool IsNonTemporal>
HWY_INLINE void write_lines(std::byte* to, const std::byte* from) {
  FERRULE_UNROLL
  for (std::size_t at = 0; at < Count * line_bytes; at += sizeof(Words)) {
    const Words words = load(reinterpret_cast<const std::uint32_t*>(from + at));
    auto* const place = reinterpret_cast<std::uint32_t*>(to + at);
    IsNonTemporal ? hn::Stream(words, word_tag, place) : store(words, place);
  }
}

/// It goes down a band of columns, so that each is read in order, and writes two whole cache lines
/// of each row. A row's last line may reach into the next band. Unless the core follows the columns
/// by itself, the next band is prefetched meanwhile.
template <typename T, ReadOrder How, bool IsNonTemporal>
class Bands {
 public:
  Bands(const Transposition& transposition, const TransposedTile& tile)
      : tile_(tile),
        from_{reinterpret_cast<const T*>(tile.from), transposition.from_stride},
        row_bytes_(transposition.to_stride * width),
        starts_lines_(bytes_to_boundary(tile.to, line_bytes) == 0 && row_bytes_ % line_bytes == 0),
        carries_(prefetches_next && IsNonTemporal && !starts_lines_ &&
                 tile.size.rows * pitch * sizeof(T) <= workspace_bytes) {}

  void run() const {
    for (std::int64_t left = 0; left < tile_.size.columns; left += band) run_band(left);
  }

 private:
  static constexpr bool prefetches_next = How != ReadOrder::ManyRuns;
  static constexpr std::int64_t width = sizeof(T);
  static constexpr std::int64_t line = line_bytes / width;
  static constexpr std::int64_t band = 2 * line;
  static constexpr std::int64_t pitch = band + line;
  static constexpr std::int64_t most_rows = std::max<std::int64_t>(16, line);

  /// A band's part of each row.
  struct Span {
    bool starts_row;
    bool is_whole_lines;
    std::int64_t own_bytes;
    std::int64_t transposed_bytes;
  };

  HWY_INLINE void run_band(std::int64_t left) const {
    const TileSize size = tile_.size;
    const std::int64_t own = std::min(band, size.columns - left);
    const std::int64_t reach = std::min(starts_lines_ ? round_up(own, line) : own + line,
                                        size.columns + tile_.columns_after - left);
    const std::int64_t carried = carries_ && left > 0 ? std::min(line, reach) : 0;
    const bool starts_row = tile_.columns_before + left == 0;
    const Span span{starts_row, starts_lines_ ? reach == band : reach == pitch && !starts_row,
                    own * width, reach * width};
    RowPrefetcher next(from_[left + reach], from_.stride, band, size.rows);
    for (std::int64_t top = 0; top < size.rows; top += most_rows) {
      const std::int64_t rows = std::min(most_rows, size.rows - top);
      const Rows<T> staged = workspace_.from(carries_ ? top : 0);
      if constexpr (!prefetches_next) prefetch_below(from_.from(left, top), reach);
      copy_transposing<false>(staged[0] + carried, pitch, from_[left + carried] + top, from_.stride,
                              {rows, reach - carried});
      for (std::int64_t row = 0; row < rows; ++row) {
        // Memory serves one column at a time, or four, faster than a whole band side by side.
        if constexpr (How == ReadOrder::OneRun) next.advance<band / line>();
        if (How == ReadOrder::FewRuns && row % 2 == 0) next.advance<1, 2 * band / line>();
        auto* const transposed = reinterpret_cast<std::byte*>(staged[row]);
        std::byte* const to = tile_.to + (top + row) * row_bytes_ + left * width;
        if constexpr (!IsNonTemporal) prefetch_destination(to, top + row);
        write(to, transposed, span);
        if (carries_) write_lines<1, false>(transposed, transposed + band * width);
      }
    }
  }

  /// Into the second cache, as lines that are a power of two apart crowd each other out of the
  /// first.
  static HWY_INLINE void prefetch_below(Rows<const T> columns, std::int64_t count) {
    for (std::int64_t column = 0; column < count; ++column) {
      FERRULE_UNROLL
      for (std::int64_t at = 0; at < most_rows; at += line)
        prefetch<2>(columns[column], 2 * line + at);
    }
  }

  /// Past the last row it goes on to the top of the next band.
  HWY_INLINE void prefetch_destination(const std::byte* to, std::int64_t row) const {
    constexpr std::int64_t rows_ahead = 32;
    const std::int64_t height = tile_.size.rows;
    const std::int64_t ahead = rows_ahead * row_bytes_ + bytes_to_boundary(to, line_bytes) +
                               (row + rows_ahead < height ? 0 : band * width - height * row_bytes_);
    FERRULE_UNROLL
    for (std::int64_t i = 0; i < band / line; ++i) prefetch<2>(to, ahead + i * line_bytes);
  }

  HWY_INLINE void write(std::byte* to, const std::byte* transposed, Span span) const {
    const std::int64_t lead = bytes_to_boundary(to, line_bytes);
    if (HWY_LIKELY(span.is_whole_lines))
      return write_lines<band / line, IsNonTemporal>(to + lead, transposed + lead);
    const std::int64_t begin = span.starts_row ? 0 : lead;
    const std::int64_t end = std::min(
        span.own_bytes + bytes_to_boundary(to + span.own_bytes, line_bytes), span.transposed_bytes);
    if (begin >= end) return;
    if constexpr (IsNonTemporal)
      return copy_non_temporal(to + begin, transposed + begin, end - begin);
    std::memcpy(to + begin, transposed + begin, end - begin);
  }

  const TransposedTile tile_;
  const Rows<const T> from_;
  const std::int64_t row_bytes_;
  const bool starts_lines_;
  /// Each row keeps what it transposed of the next band, which spares a third of the work. That
  /// does not pay for arrays that stay in the cache.
  const bool carries_;
  const Rows<T> workspace_{reinterpret_cast<T*>(thread_workspace()), pitch};
};

/// It transposes a block into the workspace while it writes out the block before, in longer runs
/// than a band has.
template <typename T>
class Blocks {
 public:
  void run(Rows<T> to, Rows<const T> from, TileSize size) {
    for (std::int64_t left = 0; left < size.columns; left += block_columns) {
      for (std::int64_t top = 0; top < size.rows; top += block_rows) {
        const TileSize block{std::min(block_rows, size.rows - top),
                             std::min(block_columns, size.columns - left)};
        transpose_block(from.from(left, top), block);
        while (unwritten_.rows > 0) write_row();
        std::swap(filling_, full_);
        next_in_ = full_;
        next_out_ = to.from(top, left);
        unwritten_ = block;
      }
    }
    while (unwritten_.rows > 0) write_row();
  }

 private:
  static constexpr std::int64_t line = line_bytes / sizeof(T);
  static constexpr std::int64_t side = square_side<T>;
  static constexpr std::int64_t block_rows = sizeof(T) >= 4 ? 128 : 256;
  static constexpr std::int64_t block_columns = sizeof(T) <= 4 ? 256 : 128;
  /// The padding spreads the rows over the sets of the cache.
  static constexpr std::int64_t pitch = block_columns + line;
  static_assert(2 * block_rows * pitch * sizeof(T) <= workspace_bytes);

  void transpose_block(Rows<const T> from, TileSize size) {
    constexpr std::int64_t step = block_columns / side;  // As much as a row has.
    for (std::int64_t column = 0; column < size.columns; column += side) {
      const bool is_last = column + side >= size.columns;
      RowPrefetcher next(is_last ? from[0] + size.rows : from[column + side], from.stride, side,
                         size.rows);
      for (std::int64_t row = 0; row < size.rows; row += step) {
        for (std::int64_t i = 0; i < block_columns / line; i += 4) next.advance<1, 4>();
        copy_transposing<false>(
            filling_ + row * pitch + column, pitch, from[column] + row, from.stride,
            {std::min(step, size.rows - row), std::min(side, size.columns - column)});
        if (unwritten_.rows > 0) write_row();
      }
    }
  }

  void write_row() {
    copy_non_temporal(reinterpret_cast<std::byte*>(next_out_.data),
                      reinterpret_cast<std::byte*>(next_in_), unwritten_.columns * sizeof(T));
    next_in_ += pitch;
    next_out_ = next_out_.from(1);
    --unwritten_.rows;
  }

  T* filling_ = reinterpret_cast<T*>(thread_workspace());
  T* full_ = filling_ + block_rows * pitch;
  // What is left of the full block.
  T* next_in_ = nullptr;
  Rows<T> next_out_{};
  TileSize unwritten_{0, 0};
};

}  // namespace

void transpose_tile(const Transposition& how, const TransposedTile& tile) {
  visit_width(how.element_bytes, [&]<typename T>(std::type_identity<T>) {
    if (!how.is_non_temporal) return Bands<T, ReadOrder::FewRuns, false>(how, tile).run();
    if (how.follows_band()) return Bands<T, ReadOrder::ManyRuns, true>(how, tile).run();
    if (how.suits_blocks()) {
      return Blocks<T>().run({reinterpret_cast<T*>(tile.to), how.to_stride},
                             {reinterpret_cast<const T*>(tile.from), how.from_stride}, tile.size);
    }
    if (tuning().read_order == ReadOrder::OneRun)
      return Bands<T, ReadOrder::OneRun, true>(how, tile).run();
    Bands<T, ReadOrder::FewRuns, true>(how, tile).run();
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(transpose_tile);

namespace ferrule::detail::cpu {

std::optional<TileSize> tile_for(const Transposition& transposition, std::int64_t count) {
  constexpr std::int64_t side = 256;
  const std::size_t bytes = count * transposition.element_bytes;
  if (transposition.follows_band() && bytes >= 4 * mebibyte) {
    if (transposition.is_non_temporal) return TileSize{4 * side, side / 2};
    // On Emerald Rapids this is 1.15 times as fast as a tile of 512 rows.
    return TileSize{transposition.element_bytes < 4 ? side / 2 : side / 4, side};
  }
  // The rest is measured on Zen 4.
  if (!transposition.is_non_temporal) {
    const bool fills_lines =
        transposition.to_stride * transposition.element_bytes % line_bytes == 0;
    if (!tuning().transposes_cached_in_bands || bytes < (fills_lines ? 4 : 8) * mebibyte)
      return std::nullopt;
    return TileSize{2 * side, side / 2};
  }
  if (bytes < 16 * mebibyte) return std::nullopt;  // The threads would not be kept busy.
  if (!transposition.suits_blocks())
    return TileSize{side, static_cast<std::int64_t>(4 * kibibyte / transposition.element_bytes)};
  // Nothing is written while a tile's first block is transposed, so a tile should have many.
  const std::int64_t tiles = std::max(16, 2 * pool_size());
  return TileSize{side * std::clamp<std::int64_t>(count / (side * side * tiles), 1, 8), side};
}

}  // namespace ferrule::detail::cpu
#endif
