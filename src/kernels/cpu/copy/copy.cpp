#include "kernels/cpu/copy/copy.h"

#include <hwy/cache_control.h>

#include <bit>
#include <span>
#include <utility>

#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/copy/copy.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/copy/copy-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
void copy_rows(T* to, std::int64_t to_stride, const T* from, std::int64_t from_stride,
               TileSize size) {
  const std::int64_t ahead = size.rows > 4 && to_stride > 2 * size.columns ? 4 * to_stride : 0;
  const bool reads_apart = size.rows > 1 && from_stride > size.columns + lanes<T>;
  for (std::int64_t row = 0; row < size.rows; ++row) {
    for (std::int64_t i = 0;
         reads_apart && i < std::min<std::int64_t>(size.columns, 1024 / sizeof(T));
         i += line_bytes / sizeof(T))
      prefetch<2>(from + row * from_stride + i, 8 * from_stride);
    // The processor does not foresee the start of a short run.
    for (std::int64_t i = 0;
         ahead != 0 && i < std::min<std::int64_t>(size.columns, 512 / sizeof(T));
         i += line_bytes / sizeof(T))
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
void reverse_rows(T* to, std::int64_t to_stride, const T* from, std::int64_t from_stride,
                  TileSize size) {
  for (std::int64_t row = 0; row < size.rows; ++row, to += to_stride, from += from_stride) {
    if constexpr (sizeof(T) == 1) {
      copy_run(to, 1, from, -1, size.columns);
    } else {
      // The last vector overlaps its neighbour.
      for (std::int64_t column = 0; column < size.columns; column += lanes<T>) {
        const std::int64_t at = std::min(column, size.columns - lanes<T>);
        store(hn::Reverse(Tag<T>(), load(from - at - (lanes<T> - 1))), to + at);
      }
    }
  }
}

/// Into a dense tile, by one permutation for as many short rows as a vector holds. False if that is
/// not at least two.
bool copy_short_rows(std::uint32_t* to, const std::uint32_t* from, TileStrides in, TileSize size) {
  constexpr std::int64_t width = lanes<float>;
  const std::int64_t row_span = (size.columns - 1) * in.column + 1;
  if (2 * size.columns > width || in.row < 0 || in.column < 0 || in.row + row_span > width ||
      size.count() < 8 * width)
    return false;
  const std::int64_t rows =
      std::min(width / size.columns, in.row == 0 ? width : (width - row_span) / in.row + 1);
  std::int32_t offsets[width] = {};
  for (std::int64_t row = 0, lane = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < size.columns; ++column)
      offsets[lane++] = static_cast<std::int32_t>(row * in.row + column * in.column);
  }
  const auto order = hn::SetTableIndices(word_tag, offsets);
  const std::int64_t read = rows * in.row;
  const std::int64_t written = rows * size.columns;
  std::int64_t readable = (size.rows - 1) * in.row + row_span;
  for (std::int64_t left = size.count(); left > 0; left -= written, readable -= read) {
    store_up_to(hn::TableLookupLanes(load_up_to(from, readable), order), to, left);
    from += read, to += written;
  }
  return true;
}

/// Transposes columns of fewer elements than a vector has. Those that lie at most `Width` apart are
/// padded to that, and unzipped.
template <std::int64_t Width = 2>
void copy_short_columns(Rows<std::uint32_t> to, Rows<const std::uint32_t> from, TileSize size) {
  constexpr std::int64_t side = lanes<float>;
  if constexpr (Width < side) {
    if (std::max(from.stride, size.rows) > Width)
      return copy_short_columns<2 * Width>(to, from, size);
  }
  const Words lane = hn::Iota(word_tag, 0);
  const Words starts = hn::Mul(hn::ShiftRight<std::countr_zero<std::uint64_t>(Width)>(lane),
                               splat(static_cast<std::uint32_t>(from.stride)));
  const auto order =
      hn::IndicesFromVec(word_tag, hn::Add(starts, hn::And(lane, splat(std::uint32_t{Width - 1}))));
  const std::int64_t end = (size.columns - 1) * from.stride + size.rows;
  // The last vector overlaps its neighbour.
  for (std::int64_t column = 0; column < size.columns; column += side) {
    const std::int64_t left = std::min(column, size.columns - side);
    Words parts[Width];
    FERRULE_UNROLL
    for (int i = 0; i < Width; ++i) {
      const std::int64_t at = (left + i * side / Width) * from.stride;
      parts[i] = load_up_to(from.data + at, end - at);
      if constexpr (Width < side) parts[i] = hn::TableLookupLanes(parts[i], order);
    }
    FERRULE_UNROLL
    for (std::int64_t round = Width; round > 1; round /= 2) unzip(parts);
    FERRULE_UNROLL
    for (int row = 0; row < Width; ++row) {
      if (row < size.rows) store(parts[row], to[row] + left);
    }
  }
}

// These are for two to four *channels*, whose elements take turns in memory.

template <typename T>
using ChannelTag = hn::CappedTag<T, 16>;

/// Of three vectors of words, lane i of number (i * sign + turn) % 3. As 3 divides no vector, one
/// such blend has all of a channel. That takes half the time of Highway's way with wide vectors.
template <int Sign, int Turn>
HWY_INLINE Words blend_three(const Words (&v)[4]) {
  static constexpr auto choices = [] {
    std::array<std::uint32_t, lanes<float>> all{};
    for (int i = 0; i < lanes<float>; ++i) all[i] = (i * Sign + Turn) % 3;
    return all;
  }();
  const Words choice = load(choices.data());
  return hn::IfThenElse(hn::Eq(choice, splat(0U)), v[0],
                        hn::IfThenElse(hn::Eq(choice, splat(1U)), v[1], v[2]));
}

/// Lane i is lane (i * step + first) of `v`, around its end.
HWY_INLINE Words stepped(Words v, std::uint32_t step, std::uint32_t first) {
  const Words from = hn::Add(hn::Mul(hn::Iota(word_tag, 0), splat(step)), splat(first));
  return hn::TableLookupLanes(
      v, hn::IndicesFromVec(word_tag, hn::And(from, splat(std::uint32_t{lanes<float> - 1}))));
}

/// A vector's length is this modulo 3, and so is its inverse.
constexpr int lanes_mod_3 = lanes<float> % 3;

template <int Channels, typename T, typename V>
HWY_INLINE void load_channels(const T* from, V (&v)[4]) {
  if constexpr (sizeof(T) == 4 && Channels > 2) {
    Words parts[4];
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) v[i] = parts[i] = load(from + std::min(i, Channels - 1) * lanes<T>);
    if constexpr (Channels == 3) {
      v[0] = stepped(blend_three<2 * lanes_mod_3, 0>(parts), 3, 0);
      v[1] = stepped(blend_three<2 * lanes_mod_3, lanes_mod_3>(parts), 3, 1);
      v[2] = stepped(blend_three<2 * lanes_mod_3, 2 * lanes_mod_3>(parts), 3, 2);
    } else {
      unzip(v);
      unzip(v);
    }
  } else if constexpr (Channels == 2) {
    hn::LoadInterleaved2(ChannelTag<T>(), from, v[0], v[1]);
  } else if constexpr (Channels == 3) {
    hn::LoadInterleaved3(ChannelTag<T>(), from, v[0], v[1], v[2]);
  } else {
    hn::LoadInterleaved4(ChannelTag<T>(), from, v[0], v[1], v[2], v[3]);
  }
}

/// Gives each channel a row. The last vectors overlap their neighbours, as in the next two.
template <int Channels, typename T>
HWY_NOINLINE void split_channels(Rows<T> to, const T* from, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += square_side<T>) {
    const std::int64_t at = std::min(i, count - square_side<T>);
    hn::Vec<ChannelTag<T>> v[4];
    load_channels<Channels>(from + at * Channels, v);
    FERRULE_UNROLL
    for (int row = 0; row < Channels; ++row) hn::StoreU(v[row], ChannelTag<T>(), to[row] + at);
  }
}

/// It reads nothing before its channel's first element or after its last.
template <int Channels, typename T>
HWY_NOINLINE void take_channel(T* to, const T* from, std::int64_t count) {
  const std::int64_t last = count - square_side<T>;
  hn::Vec<ChannelTag<T>> v[4];
  for (std::int64_t at = 0; at < last; at += square_side<T>) {
    load_channels<Channels>(from + at * Channels, v);
    hn::StoreU(v[0], ChannelTag<T>(), to + at);
  }
  load_channels<Channels>(from + last * Channels - (Channels - 1), v);
  hn::StoreU(v[Channels - 1], ChannelTag<T>(), to + last);
}

template <int Channels, typename T>
HWY_NOINLINE void join_channels(T* to, Rows<const T> from, std::int64_t count) {
  const ChannelTag<T> tag;
  for (std::int64_t i = 0; i < count; i += square_side<T>) {
    const std::int64_t at = std::min(i, count - square_side<T>);
    const auto of = [&](int row) FERRULE_INLINE_LAMBDA { return hn::LoadU(tag, from[row] + at); };
    if constexpr (Channels == 2) hn::StoreInterleaved2(of(0), of(1), tag, to + 2 * at);
    if constexpr (Channels == 3 && sizeof(T) == 4) {
      constexpr std::uint32_t third = 11;  // Modulo any number of lanes.
      const Words v[4] = {stepped(of(0), third, 0), stepped(of(1), third, -third),
                          stepped(of(2), third, -2 * third)};
      store(blend_three<1, 0>(v), to + 3 * at);
      store(blend_three<1, lanes_mod_3>(v), to + 3 * at + lanes<T>);
      store(blend_three<1, 2 * lanes_mod_3>(v), to + 3 * at + 2 * lanes<T>);
    } else if constexpr (Channels == 3) {
      hn::StoreInterleaved3(of(0), of(1), of(2), tag, to + 3 * at);
    }
    if constexpr (Channels == 4)
      hn::StoreInterleaved4(of(0), of(1), of(2), of(3), tag, to + 4 * at);
  }
}

/// Into contiguous rows. False if neither side has such channels.
template <typename T, int Channels = 2>
bool copy_channels(Rows<T> to, const T* from, TileStrides in, TileSize size) {
  if (size.columns == Channels && to.stride == Channels && in.row == 1 &&
      size.rows >= square_side<T>) {
    join_channels<Channels, T>(to.data, {from, in.column}, size.rows);
  } else if (in.column != Channels || size.columns <= square_side<T>) {
    if constexpr (Channels < 4) return copy_channels<T, Channels + 1>(to, from, in, size);
    return false;
  } else if (in.row == 1 && size.rows == Channels) {
    split_channels<Channels>(to, from, size.columns);
  } else {
    for (std::int64_t row = 0; row < size.rows; ++row)
      take_channel<Channels>(to[row], from + row * in.row, size.columns);
  }
  return true;
}

/// Transposes into rows of fewer elements than a vector has, by squares that repeat a column.
void copy_to_short_rows(Rows<std::uint32_t> to, Rows<const std::uint32_t> from, TileSize size) {
  constexpr std::int64_t side = lanes<float>;
  for (std::int64_t row = 0; row < size.rows; row += side) {
    const std::int64_t top = std::min(row, size.rows - side);
    Words square[side];
    FERRULE_UNROLL
    for (int i = 0; i < side; ++i)
      square[i] = load(from[std::min<std::int64_t>(i, size.columns - 1)] + top);
    transpose(square);
    FERRULE_UNROLL
    for (int i = 0; i < side; ++i) store_up_to(square[i], to[top + i], size.columns);
  }
}

/// Into dense rows of a few vectors, each by one permutation. False if one draws on too much.
bool permute_groups(std::uint32_t* to, const std::uint32_t* from, GroupStrides in, TileSize size,
                    std::int64_t group_length) {
  constexpr std::int64_t width = lanes<float>;
  if (in.group < 0 || in.column < 0 || in.row < 0) return false;
  const std::int64_t end = (size.rows - 1) * in.row + (size.columns / group_length - 1) * in.group +
                           (group_length - 1) * in.column + 1;
  for (std::int64_t first = 0, group = 0, column = 0; first < size.columns; first += width) {
    const std::int64_t count = std::min(width, size.columns - first);
    std::int64_t places[width];
    for (std::int64_t lane = 0; lane < count; ++lane) {
      places[lane] = group * in.group + column * in.column;
      if (++column == group_length) column = 0, ++group;
    }
    const auto [least, most] = std::ranges::minmax(std::span(places, count));
    if (most - least >= width) return false;
    std::int32_t offsets[width] = {};
    for (std::int64_t lane = 0; lane < count; ++lane)
      offsets[lane] = static_cast<std::int32_t>(places[lane] - least);
    const auto order = hn::SetTableIndices(word_tag, offsets);
    for (std::int64_t row = 0, at = least; row < size.rows; ++row, at += in.row)
      store_up_to(hn::TableLookupLanes(load_up_to(from + at, end - at), order),
                  to + row * size.columns + first, count);
  }
  return true;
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
  if (out.column == 1 && copy_channels<T>({to, out.row}, from, in, size)) return;
  if constexpr (sizeof(T) == 4) {
    const bool is_stepped = size.rows == 1 && in.column > 1;
    if (out.column == 1 && (is_stepped || out.row == size.columns) &&
        (is_stepped ? copy_short_rows(to, from, {in.column, 0}, {size.columns, 1})
                    : copy_short_rows(to, from, in, size)))
      return;
    if (out.column == 1 && in.row == 1 && in.column > 1) {
      if (size.rows < lanes<T> && size.columns >= lanes<T>)
        return copy_short_columns({to, out.row}, {from, in.column}, size);
      if (HWY_TARGET <= HWY_AVX3 && size.rows >= lanes<T> && size.columns > 4 &&
          size.columns < lanes<T>)
        return copy_to_short_rows({to, out.row}, {from, in.column}, size);
    }
  }
  if (out.column == 1 && size.columns >= 4) {
    if (in.column == 1) return copy_rows(to, out.row, from, in.row, size);
    if (in.column == -1 && size.columns >= lanes<T>)
      return reverse_rows(to, out.row, from, in.row, size);
    if (in.column == 0) return fill_rows(to, out.row, from, in.row, size);
    if (in.row == 1) return copy_transposing<true>(to, out.row, from, in.column, size);
  }
  copy_elements(to, out, from, in, size);
}

}  // namespace

void copy_tile(std::byte* to, TileStrides out, const std::byte* from, TileStrides in, TileSize size,
               std::size_t element_bytes) {
  visit_width(element_bytes,
              [&]<typename T>(std::type_identity<T>) { copy_as<T>(to, out, from, in, size); });
}

void copy_groups(std::byte* to, GroupStrides out, const std::byte* from, GroupStrides in,
                 TileSize size, std::int64_t group_length, std::int64_t element_bytes) {
  const bool is_dense = out.column == 1 && out.group == group_length && out.row == size.columns;
  if (element_bytes == 4 && is_dense && size.rows >= 16 &&
      permute_groups(reinterpret_cast<std::uint32_t*>(to),
                     reinterpret_cast<const std::uint32_t*>(from), in, size, group_length))
    return;
  std::int64_t rows = size.rows;
  std::int64_t groups = size.columns / group_length;
  if (rows > groups && size.columns < 64) {
    std::swap(rows, groups);
    std::swap(out.row, out.group);
    std::swap(in.row, in.group);
  }
  for (std::int64_t row = 0; row < rows; ++row) {
    HWY_NAMESPACE::copy_tile(to + row * out.row * element_bytes, {out.group, out.column},
                             from + row * in.row * element_bytes, {in.group, in.column},
                             {groups, group_length}, element_bytes);
  }
}

void copy_non_temporal(std::byte* to, const std::byte* from, std::int64_t size_bytes) {
  using Word = std::uint32_t;
  const auto address = reinterpret_cast<std::uintptr_t>(to);
  std::int64_t done = 0;
  // The processor joins these narrow stores with those of the run before, or after.
  const auto store_until = [&](auto tag, std::int64_t end) HWY_ATTR FERRULE_INLINE_LAMBDA {
    constexpr auto step = static_cast<std::int64_t>(hn::MaxLanes(decltype(tag)()) * sizeof(Word));
    for (; done + step <= end; done += step) {
      hn::Stream(hn::LoadU(tag, reinterpret_cast<const Word*>(from + done)), tag,
                 reinterpret_cast<Word*>(to + done));
    }
  };
  const auto store_words = [&](std::int64_t end) FERRULE_INLINE_LAMBDA {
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
  if (address % line_bytes != 0) {
    store_words(up_to(16));
    store_until(hn::Full128<Word>(), up_to(line_bytes));
  }
  store_until(Tag<Word>(), size_bytes);
  if (done == size_bytes) return;
  store_until(hn::Full128<Word>(), size_bytes);
  store_words(size_bytes);
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(copy_tile);
FERRULE_DISPATCH(copy_groups);
FERRULE_DISPATCH(copy_non_temporal);

void ferrule::detail::cpu::fence_non_temporal() { hwy::FlushStream(); }
#endif
