#include "kernels/cpu/copy.h"

#include <hwy/cache_control.h>

#include <utility>

#include "kernels/cpu/support.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/copy.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// Elements move as unsigned integers, though a complex64 is aligned only to half its size.
template <typename T>
HWY_INLINE void copy_run(T* to, std::int64_t to_stride, const T* from, std::int64_t from_stride,
                         std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(static_cast<void*>(to + i * to_stride),
                static_cast<const void*>(from + i * from_stride), sizeof(T));
  }
}

template <typename T>
void copy_elements(T* to, TileStrides out, const T* from, TileStrides in, TileSize size) {
  if (size.columns < 8 && size.rows > size.columns) {
    for (std::int64_t i = 0; i < size.columns; ++i) {
      copy_run(to + i * out.column, out.row, from + i * in.column, in.row, size.rows);
    }
    return;
  }
  for (std::int64_t i = 0; i < size.rows; ++i) {
    copy_run(to + i * out.row, out.column, from + i * in.row, in.column, size.columns);
  }
}

template <typename T>
void copy_rows(T* to, std::int64_t to_stride, const T* from, std::int64_t from_stride,
               TileSize size) {
  const std::int64_t ahead = size.rows > 4 && to_stride > 2 * size.columns ? 4 * to_stride : 0;
  for (std::int64_t row = 0; row < size.rows; ++row) {
    // The processor does not foresee the start of a short run.
    for (std::int64_t i = 0;
         ahead != 0 && i < std::min<std::int64_t>(size.columns, 512 / sizeof(T));
         i += 64 / sizeof(T))
      prefetch(to + row * to_stride + i, ahead);
    if (size.columns > 16 * lanes<T>) {
      std::memcpy(static_cast<void*>(to + row * to_stride),
                  static_cast<const void*>(from + row * from_stride), size.columns * sizeof(T));
    } else {
      convert_run(from + row * from_stride, to + row * to_stride, size.columns);
    }
  }
}

template <typename T>
void fill_rows(T* to, std::int64_t to_stride, const T* from, std::int64_t from_stride,
               TileSize size) {
  for (std::int64_t row = 0; row < size.rows; ++row) {
    T value;
    std::memcpy(&value, static_cast<const void*>(from + row * from_stride), sizeof(T));
    if (value == 0 && size.columns > 16 * lanes<T>) {
      std::memset(to + row * to_stride, 0, size.columns * sizeof(T));
      continue;
    }
    const Vector<T> filler = splat(value);
    for (std::int64_t i = 0; i < size.columns; i += lanes<T>) {
      store_up_to(filler, to + row * to_stride + i, size.columns - i);
    }
  }
}

template <typename T>
constexpr std::int64_t square_side = std::min<std::int64_t>(16, lanes<T>);

/// The source's columns are contiguous, and so are the destination's rows.
template <bool Fetches, typename T>
void copy_transposing(T* to, std::int64_t to_stride, const T* from, std::int64_t from_stride,
                      TileSize size) {
  const hn::CappedTag<T, 16> tag;
  constexpr std::int64_t side = square_side<T>;
  if (size.rows < side || size.columns < side) {
    return copy_elements(to, {to_stride, 1}, from, {1, from_stride}, size);
  }
  // The last square along each axis overlaps its neighbour.
  for (std::int64_t column = 0; column < size.columns; column += side) {
    const std::int64_t left = std::min(column, size.columns - side);
    for (std::int64_t row = 0; row < size.rows; row += side) {
      const std::int64_t top = std::min(row, size.rows - side);
      hn::Vec<decltype(tag)> square[side];
      FERRULE_UNROLL
      for (int i = 0; i < side; ++i) {
        const T* run = from + (left + i) * from_stride + top;
        if constexpr (Fetches) prefetch(run, side * from_stride);
        square[i] = hn::LoadU(tag, run);
      }
      transpose(square);
      FERRULE_UNROLL
      for (int i = 0; i < side; ++i) hn::StoreU(square[i], tag, to + (top + i) * to_stride + left);
    }
  }
}

template <typename T>
void copy_as(std::byte* to_bytes, TileStrides out, const std::byte* from_bytes, TileStrides in,
             TileSize size) {
  auto* to = reinterpret_cast<T*>(to_bytes);
  const auto* from = reinterpret_cast<const T*>(from_bytes);
  if (size.columns == 1 || (out.column != 1 && out.row == 1)) {
    std::swap(out.row, out.column);
    std::swap(in.row, in.column);
    std::swap(size.rows, size.columns);
  }
  if (out.row == size.columns * out.column && in.row == size.columns * in.column) {
    size = {1, size.count()};
  }
  if (out.column == 1 && size.columns >= 4) {
    if (in.column == 1) return copy_rows(to, out.row, from, in.row, size);
    if (in.column == 0) return fill_rows(to, out.row, from, in.row, size);
    if (in.row == 1) return copy_transposing<true>(to, out.row, from, in.column, size);
  }
  copy_elements(to, out, from, in, size);
}

std::int64_t bytes_to_boundary(const std::byte* at, std::size_t alignment) {
  return static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(at) % alignment);
}

}  // namespace

void copy_any_tile(std::byte* to, TileStrides out, const std::byte* from, TileStrides in,
                   TileSize size, std::size_t element_bytes) {
  visit_width(element_bytes,
              [&]<typename T>(std::type_identity<T>) { copy_as<T>(to, out, from, in, size); });
}

void stream_bytes(std::byte* to, const std::byte* from, std::int64_t size_bytes) {
  using Word = std::uint32_t;
  const auto address = reinterpret_cast<std::uintptr_t>(to);
  std::int64_t done = 0;
  // The processor joins these narrow stores with those of the run before, or after.
  const auto stream_until = [&](auto tag, std::int64_t end) HWY_ATTR FERRULE_INLINE_LAMBDA {
    constexpr auto step = static_cast<std::int64_t>(hn::MaxLanes(decltype(tag)()) * sizeof(Word));
    for (; done + step <= end; done += step) {
      hn::Stream(hn::LoadU(tag, reinterpret_cast<const Word*>(from + done)), tag,
                 reinterpret_cast<Word*>(to + done));
    }
  };
  const auto stream_words = [&](std::int64_t end) FERRULE_INLINE_LAMBDA {
#if HWY_ARCH_X86
    for (int word = 0; (address + done) % 4 == 0 && done + 4 <= end; done += 4) {
      std::memcpy(&word, from + done, 4);
      _mm_stream_si32(reinterpret_cast<int*>(to + done), word);
    }
#endif
    if (done < end) std::memcpy(to + done, from + done, end - done);
    done = end;
  };
  const auto up_to = [&](std::size_t alignment) {
    return std::min(size_bytes, bytes_to_boundary(to, alignment));
  };
  if (address % 64 != 0) {
    stream_words(up_to(16));
    stream_until(hn::Full128<Word>(), up_to(64));
  }
  stream_until(Tag<Word>(), size_bytes);
  if (done == size_bytes) return;
  stream_until(hn::Full128<Word>(), size_bytes);
  stream_words(size_bytes);
}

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
template <std::int64_t Columns, typename T>
void stream_bands(std::byte* to, std::int64_t to_stride, const T* from, std::int64_t from_stride,
                  TileSize size) {
  constexpr std::int64_t width = sizeof(T);
  constexpr std::int64_t line = 64 / width;
  constexpr std::int64_t band = std::max(Columns, 2 * line);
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
          stream_bytes(run + begin, turned, end - begin);
        }
      }
    }
  }
}

void stream_any_tile(std::byte* to, std::int64_t to_stride, const std::byte* from,
                     std::int64_t from_stride, TileSize size, std::size_t element_bytes) {
  visit_width(element_bytes, [&]<typename T>(std::type_identity<T>) {
    // Rows that are a multiple of a page apart are written slowly, unless in longer runs.
    const auto stream = to_stride * sizeof(T) % 4096 == 0 ? &stream_bands<64, T>
                                                          : &stream_bands<4 * lanes<float>, T>;
    stream(to, to_stride, reinterpret_cast<const T*>(from), from_stride, size);
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(copy_any_tile);
HWY_EXPORT(stream_bytes);
HWY_EXPORT(stream_any_tile);

void copy_tile(std::byte* to, TileStrides to_strides, const std::byte* from,
               TileStrides from_strides, TileSize size, std::size_t element_bytes) {
  HWY_DYNAMIC_DISPATCH(copy_any_tile)(to, to_strides, from, from_strides, size, element_bytes);
}

void stream_run(std::byte* to, const std::byte* from, std::int64_t size_bytes) {
  HWY_DYNAMIC_DISPATCH(stream_bytes)(to, from, size_bytes);
}

void stream_transposed(std::byte* to, std::int64_t to_stride, const std::byte* from,
                       std::int64_t from_stride, TileSize size, std::size_t element_bytes) {
  HWY_DYNAMIC_DISPATCH(stream_any_tile)
  (to, to_stride, from, from_stride, size, element_bytes);
}

void finish_streaming() { hwy::FlushStream(); }

}  // namespace ferrule::detail::cpu
#endif
