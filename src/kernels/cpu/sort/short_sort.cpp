#include "kernels/cpu/sort/short_sort.h"

#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/sort/short_sort.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/vectors-inl.h"
#include "kernels/cpu/sort/quickselect.h"
#include "kernels/cpu/support.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t block_rows = 64;
/// The keys or the places of a block: a row for each of its columns.
using Columns = std::array<Key, ShortRows::longest * block_rows>;

/// A true lane is -1.
HWY_INLINE Ints minus_one_if(hn::Mask<Tag<Key>> mask) { return hn::VecFromMask(int_tag, mask); }

/// For one vector of rows. Each pair is compared once.
void count_places(Rows<const Key> keys, std::int64_t length, Rows<Key> places) {
  for (std::int64_t i = 0; i < length; ++i) {
    const Ints own = load(keys[i]);
    Ints place = splat(static_cast<Key>(i));
    for (std::int64_t j = 0; j < i; ++j) {
      const Ints passes = minus_one_if(hn::Lt(own, load(keys[j])));
      place = hn::Add(place, passes);
      store(hn::Sub(load(places[j]), passes), places[j]);
    }
    store(place, places[i]);
  }
}

void keep_sides_in_order(Rows<Key> places, std::int64_t length, Key middle) {
  Ints low = splat(0);
  Ints high = splat(middle + 1);
  for (std::int64_t i = 0; i < length; ++i) {
    const Ints place = load(places[i]);
    const auto is_low = hn::Lt(place, splat(middle));
    const auto is_high = hn::Gt(place, splat(middle));
    store(hn::IfThenElse(is_low, low, hn::IfThenElse(is_high, high, place)), places[i]);
    low = hn::Sub(low, minus_one_if(is_low));
    high = hn::Sub(high, minus_one_if(is_high));
  }
}

void order_block(const ShortRows& shape, const std::byte* from, std::int64_t rows,
                 std::uint32_t* out) {
  const std::int64_t length = shape.length;
  const auto bytes = [](auto& array) { return reinterpret_cast<std::byte*>(array.data()); };
  alignas(line_bytes) Columns keys;
  alignas(line_bytes) Columns places;
  if (rows < block_rows) keys.fill(0);
  write_stable_keys(shape.dtype, from, rows * length, places.data());
  cpu::copy_tile(bytes(keys), {block_rows, 1}, bytes(places), {1, length}, {length, rows},
                 sizeof(Key));
  for (std::int64_t row = 0; row < rows; row += lanes<Key>) {
    count_places({&keys[row], block_rows}, length, {&places[row], block_rows});
    if (shape.partition >= 0)
      keep_sides_in_order({&places[row], block_rows}, length, static_cast<Key>(shape.partition));
  }
  Columns& ordered = keys;
  for (std::int64_t i = 0; i < length; ++i) {
    const Key* const own = &places[i * block_rows];
    for (std::int64_t row = 0; shape.gives_elements && row < rows; ++row)
      std::memcpy(&ordered[row * length + own[row]], from + (row * length + i) * sizeof(Key),
                  sizeof(Key));
    for (std::int64_t row = 0; !shape.gives_elements && row < rows; ++row)
      ordered[row * length + own[row]] = static_cast<Key>(i);
  }
  cpu::copy_tile(reinterpret_cast<std::byte*>(out), {shape.count, 1},
                 bytes(ordered) + shape.first * sizeof(Key), {length, 1}, {rows, shape.count},
                 sizeof(Key));
}

}  // namespace

void order_short_rows(const ShortRows& shape, const void* from, std::uint32_t* out) {
  const std::int64_t row_bytes = shape.length * static_cast<std::int64_t>(size_of(shape.dtype));
  parallel_items(ceil_div(shape.rows, block_rows), 128 / shape.length, [&](std::int64_t block) {
    const std::int64_t first = block * block_rows;
    order_block(shape, static_cast<const std::byte*>(from) + first * row_bytes,
                std::min(block_rows, shape.rows - first), out + first * shape.count);
  });
}

void order_by_counting(const std::uint32_t* ranks, std::int64_t count, std::uint32_t* out) {
  constexpr std::int64_t width = lanes<float>;
  // Signed, as most processors compare no others in one instruction.
  std::int32_t keys[longest_counted];
  for (std::int64_t i = 0; i < count; i += width)
    store(hn::BitCast(int_tag, hn::Xor(load(ranks + i), splat(1U << 31))), keys + i);
  for (std::int64_t first = 0; first < count; first += width) {
    const Ints own = load(keys + first);
    const std::int64_t end = std::min(first + width, count);
    // Earlier elements come before unless they are larger, and later ones if they are smaller. A
    // true lane is -1.
    Ints places = hn::Iota(int_tag, static_cast<std::int32_t>(first));
    const auto larger = [&](std::int64_t j) FERRULE_INLINE_LAMBDA {
      return hn::VecFromMask(int_tag, hn::Gt(splat(keys[j]), own));
    };
    const auto smaller = [&](std::int64_t j) FERRULE_INLINE_LAMBDA {
      return hn::VecFromMask(int_tag, hn::Lt(splat(keys[j]), own));
    };
    _Pragma("GCC unroll 4") for (std::int64_t j = 0; j < first; ++j) places =
        hn::Add(places, larger(j));
    for (std::int64_t j = first; j < end; ++j)
      places = hn::Add(
          places, hn::IfThenElse(hn::FirstN(int_tag, j - first), hn::Neg(smaller(j)), larger(j)));
    _Pragma("GCC unroll 4") for (std::int64_t j = end; j < count; ++j) places =
        hn::Sub(places, smaller(j));
    std::int32_t found[width];
    store(places, found);
    for (std::int64_t i = first; i < end; ++i) out[found[i - first]] = i;
  }
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(order_short_rows);
FERRULE_DISPATCH(order_by_counting);
#endif
