// What copies of tiles and large transpositions share.
#if defined(FERRULE_CPU_COPY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_COPY_INL_H
#undef FERRULE_CPU_COPY_INL_H
#else
#define FERRULE_CPU_COPY_INL_H
#endif

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

/// Elements move as unsigned integers, though a complex64 is aligned only to half its size.
template <typename T>
HWY_INLINE void copy_run(T* to, std::int64_t to_stride, const T* from, std::int64_t from_stride,
                         std::int64_t count) {
#pragma GCC unroll 4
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
constexpr std::int64_t square_side = std::min<std::int64_t>(16, lanes<T>);

/// The source's columns are contiguous, and so are the destination's rows.
template <bool Prefetches, typename T>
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
        if constexpr (Prefetches) prefetch(run, side * from_stride);
        square[i] = hn::LoadU(tag, run);
      }
      transpose(square);
      FERRULE_UNROLL
      for (int i = 0; i < side; ++i) hn::StoreU(square[i], tag, to + (top + i) * to_stride + left);
    }
  }
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
