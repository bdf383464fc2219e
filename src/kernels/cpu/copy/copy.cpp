#include "kernels/cpu/copy/copy.h"

#include <hwy/cache_control.h>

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
  for (std::int64_t row = 0; row < size.rows; ++row) {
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

}  // namespace

void copy_tile(std::byte* to, TileStrides out, const std::byte* from, TileStrides in, TileSize size,
               std::size_t element_bytes) {
  visit_width(element_bytes,
              [&]<typename T>(std::type_identity<T>) { copy_as<T>(to, out, from, in, size); });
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
FERRULE_DISPATCH(copy_non_temporal);

void ferrule::detail::cpu::fence_non_temporal() { hwy::FlushStream(); }
#endif
