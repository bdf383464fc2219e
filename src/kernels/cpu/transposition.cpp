#include "kernels/cpu/transposition.h"

#include <algorithm>
#include <utility>

#include "base/thread_pool.h"
#include "kernels/cpu/support.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/transposition.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/copy-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

template <int Count>
HWY_INLINE void stream_lines(std::byte* to, const std::byte* from) {
  FERRULE_UNROLL
  for (std::size_t at = 0; at < Count * 64; at += sizeof(Words)) {
    hn::Stream(load(reinterpret_cast<const std::uint32_t*>(from + at)), word_tag,
               reinterpret_cast<std::uint32_t*>(to + at));
  }
}

/// Goes down a few columns at a time, which memory serves faster than a whole band side by side.
template <typename T>
class ColumnFetcher {
 public:
  ColumnFetcher(Rows<const T> columns, std::int64_t first, std::int64_t length)
      : columns_(columns), length_(length), first_(first) {}

  HWY_INLINE void fetch_line() {
    prefetch<2>(columns_.data, (first_ + turn_) * columns_.stride + done_);
    if (++turn_ < at_once) return;
    turn_ = 0;
    done_ += 64 / sizeof(T);
    if (done_ < length_) return;
    done_ = 0;
    // A column that does not start a line ends in one more.
    for (const std::int64_t end = first_ + at_once; first_ < end; ++first_)
      prefetch<2>(columns_.data, first_ * columns_.stride + length_ - 1);
  }

 private:
  static constexpr int at_once = reads_one_run ? 1 : 4;

  Rows<const T> columns_;
  std::int64_t length_;
  std::int64_t first_;
  std::int64_t done_ = 0;
  int turn_ = 0;
};

/// It goes down a band of columns, so that each is read in order, and writes a few whole cache
/// lines of each row. A row's last line may reach into the next band, which is fetched meanwhile.
template <typename T>
void stream_bands(std::byte* to, std::int64_t to_stride, const T* from, std::int64_t from_stride,
                  TileSize size) {
  constexpr std::int64_t width = sizeof(T);
  constexpr std::int64_t line = 64 / width;
  constexpr std::int64_t band = std::max(4 * lanes<float>, 2 * line);
  constexpr std::int64_t most_rows = std::max<std::int64_t>(16, line);
  const bool rows_start_lines = bytes_to_boundary(to, 64) == 0 && to_stride % line == 0;
  const std::int64_t reach = rows_start_lines ? band : band + line;
  alignas(64) T staged[most_rows][band + line];
  for (std::int64_t left = 0; left < size.columns; left += band) {
    const std::int64_t columns = std::min(reach, size.columns - left);
    ColumnFetcher<T> next({from, from_stride}, left + reach, size.rows);
    for (std::int64_t top = 0; top < size.rows; top += most_rows) {
      const std::int64_t rows = std::min(most_rows, size.rows - top);
      copy_transposing<false>(staged[0], band + line, from + left * from_stride + top, from_stride,
                              {rows, columns});
      for (std::int64_t row = 0; row < rows; ++row) {
        FERRULE_UNROLL
        for (std::int64_t i = 0; i < band / line; ++i) next.fetch_line();
        std::byte* const run = to + ((top + row) * to_stride + left) * width;
        const std::int64_t lead = bytes_to_boundary(run, 64);
        const std::int64_t begin = left == 0 ? 0 : lead;
        const std::int64_t end = std::min(band * width + lead, columns * width);
        const std::byte* const turned = reinterpret_cast<std::byte*>(staged[row]) + begin;
        if (begin == lead && end - begin == band * width) {
          stream_lines<band / line>(run + begin, turned);
        } else if (begin < end) {
          stream_run(run + begin, turned, end - begin);
        }
      }
    }
  }
}

/// It turns a block into the workspace while it writes out the block before, in longer runs than a
/// band has.
template <typename T>
class BlockStream {
 public:
  void run(Rows<T> to, Rows<const T> from, TileSize size) {
    for (std::int64_t left = 0; left < size.columns; left += block_columns) {
      for (std::int64_t top = 0; top < size.rows; top += block_rows) {
        const TileSize block{std::min(block_rows, size.rows - top),
                             std::min(block_columns, size.columns - left)};
        turn(from.from(left, top), block);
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
  static constexpr std::int64_t line = 64 / sizeof(T);
  static constexpr std::int64_t side = square_side<T>;
  static constexpr std::int64_t block_rows = sizeof(T) >= 4 ? 128 : 256;
  static constexpr std::int64_t block_columns = sizeof(T) <= 4 ? 256 : 128;
  /// The padding spreads the rows over the sets of the cache.
  static constexpr std::int64_t pitch = block_columns + line;
  static_assert(2 * block_rows * pitch * sizeof(T) <= workspace_bytes);

  void turn(Rows<const T> from, TileSize size) {
    constexpr std::int64_t step = block_columns / side;  // It turns as much as a row has.
    for (std::int64_t column = 0; column < size.columns; column += side) {
      const bool is_last = column + side >= size.columns;
      ColumnFetcher<T> next(from.from(0, is_last ? size.rows : 0), is_last ? 0 : column + side,
                            size.rows);
      for (std::int64_t row = 0; row < size.rows; row += step) {
        for (std::int64_t i = 0; i < block_columns / line; ++i) next.fetch_line();
        copy_transposing<false>(
            filling_ + row * pitch + column, pitch, from[column] + row, from.stride,
            {std::min(step, size.rows - row), std::min(side, size.columns - column)});
        if (unwritten_.rows > 0) write_row();
      }
    }
  }

  void write_row() {
    stream_run(reinterpret_cast<std::byte*>(next_out_.data), reinterpret_cast<std::byte*>(next_in_),
               unwritten_.columns * sizeof(T));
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

void stream_tile(std::byte* to, std::int64_t to_stride, const std::byte* from,
                 std::int64_t from_stride, TileSize size, std::size_t element_bytes,
                 bool in_blocks) {
  visit_width(element_bytes, [&]<typename T>(std::type_identity<T>) {
    const auto* const columns = reinterpret_cast<const T*>(from);
    if (!in_blocks) return stream_bands(to, to_stride, columns, from_stride, size);
    BlockStream<T>().run({reinterpret_cast<T*>(to), to_stride}, {columns, from_stride}, size);
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {
namespace {

/// Memory takes short runs slowly if they are this far apart. On Zen 3, blocks are then 1.05 to 1.5
/// times as fast as bands, and otherwise 0.9 times.
bool suits_blocks(std::int64_t to_stride, std::size_t element_bytes) {
  return to_stride * element_bytes % kibibyte == 0;
}

}  // namespace

HWY_EXPORT(stream_tile);

void stream_transposed(std::byte* to, std::int64_t to_stride, const std::byte* from,
                       std::int64_t from_stride, TileSize size, std::size_t element_bytes) {
  const bool in_blocks = suits_blocks(to_stride, element_bytes);
  HWY_DYNAMIC_DISPATCH(stream_tile)
  (to, to_stride, from, from_stride, size, element_bytes, in_blocks);
}

TileSize transposed_tile(std::int64_t count, std::int64_t to_stride, std::size_t element_bytes) {
  constexpr std::int64_t side = 256;
  // Measured on Zen 4.
  if (!suits_blocks(to_stride, element_bytes))
    return {side, static_cast<std::int64_t>(4 * kibibyte / element_bytes)};
  // Nothing is written while a tile's first block is turned, so a tile should have many.
  const std::int64_t tiles = std::max(16, 2 * pool_size());
  return {side * std::clamp<std::int64_t>(count / (side * side * tiles), 1, 8), side};
}

}  // namespace ferrule::detail::cpu
#endif
