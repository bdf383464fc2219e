#include "kernels/cpu/sort/quickselect.h"

#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/sort/quickselect.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t width = lanes<Key>;
constexpr Key last_key = std::numeric_limits<Key>::max();
/// So few keys are just sorted.
constexpr std::int64_t few_keys = 4 * width;
constexpr std::int64_t most_samples = 256;

template <typename T>
void write_float_keys(const T* numbers, std::int64_t count, Key* keys) {
  for (std::int64_t i = 0; i < count; i += width) {
    const Ints bits = hn::BitCast(int_tag, load_up_to(numbers + i, count - i));
    const Ints size = hn::And(bits, splat(last_key));
    const Ints key = hn::IfThenElse(hn::Lt(bits, splat(0)), hn::Neg(size), size);
    store_up_to(
        hn::IfThenElse(hn::Gt(size, splat(std::bit_cast<Key>(infinity))), splat(last_key), key),
        keys + i, count - i);
  }
}

void sort_in_place(Key* keys, Key* spare, std::int64_t count) {
  cpu::sort_keys(Dtype::Int32, {keys, spare, keys, count});
}

/// A pivot that leaves few keys on the side of place `kth`. Within a vector of an end, it is one of
/// the lanes' extremes, and surely on the far side of that place. Otherwise it is a sample's
/// quantile, moved toward the middle by its likely error.
Key choose_pivot(const Key* keys, std::int64_t count, std::int64_t kth) {
  std::array<Key, 2 * most_samples> sample;
  const bool is_low = 2 * kth < count;
  const std::int64_t depth = is_low ? kth : count - 1 - kth;
  if (depth < width) {
    const Ints flip = splat<Key>(is_low ? 0 : -1);
    Ints least = hn::Xor(load(keys), flip);
    for (std::int64_t i = width; i + width <= count; i += width)
      least = hn::Min(least, hn::Xor(load(keys + i), flip));
    store(least, sample.data());
    sort_in_place(sample.data(), nullptr, width);
    return is_low ? sample[depth] : std::max(~sample[depth], ~last_key + 1) - 1;
  }
  const std::int64_t size = std::clamp(count / 64, 2 * width, most_samples);
  const std::int64_t step = (count / size - 1) | 1;
  for (std::int64_t i = 0; i < size; ++i) sample[i] = keys[i * step];
  sort_in_place(sample.data(), sample.data() + most_samples, size);
  const std::int64_t expected = depth * size / count;
  const std::int64_t place = expected + 1 + static_cast<std::int64_t>(std::sqrt(expected));
  return sample[is_low ? place : size - 1 - place];
}

struct Threshold {
  Key key;
  std::int64_t quota;  ///< How many equal keys come before the place.
};

/// Equal keys always stay on one side of a cut.
Threshold find_threshold(const Key* row, Key* spare, std::int64_t length, std::int64_t kth) {
  auto* keys = const_cast<Key*>(row);  // A partition only reads them.
  Key* to = spare;
  Key* other = spare + length;
  std::int64_t count = length;
  for (int cuts = 2 * std::bit_width<std::uint64_t>(length); count > few_keys && cuts > 0; --cuts) {
    const Key pivot = choose_pivot(keys, count, kth);
    std::int64_t cut = partition_keys({keys, to, nullptr, count}, pivot);
    if (cut == 0) cut = partition_keys({keys, to, nullptr, count}, pivot + 1);
    if (cut == count) {  // None is above the pivot, so those that equal it are set apart.
      const Key largest = *std::max_element(keys, keys + count);
      cut = largest == ~last_key ? 0 : partition_keys({keys, to, nullptr, count}, largest - 1);
      if (kth >= cut) return {largest, kth - cut};
    }
    keys = std::exchange(to, other) + (kth < cut ? 0 : cut);
    other = to == spare ? spare + length : spare;
    count = kth < cut ? cut : count - cut;
    kth -= kth < cut ? 0 : cut;
  }
  std::copy_n(keys, count, to);
  sort_in_place(to, other, count);
  return {to[kth], to + kth - std::lower_bound(to, to + kth, to[kth])};
}

/// Appends the indices of the lanes that are chosen.
HWY_INLINE void append(std::uint32_t*& next, hn::Mask<Tag<Key>> chosen, std::int64_t first) {
#if HWY_TARGET <= HWY_AVX3
  const auto count = static_cast<std::int64_t>(hn::CountTrue(int_tag, chosen));
  const Ints indices = hn::Add(hn::Iota(int_tag, 0), splat(static_cast<Key>(first)));
  hn::BlendedStore(hn::Compress(indices, chosen), hn::FirstN(int_tag, count), int_tag,
                   reinterpret_cast<Key*>(next));
  next += count;
#else
  std::uint8_t set[8];
  hn::StoreMaskBits(int_tag, chosen, set);
  for (unsigned left = set[0]; left != 0; left &= left - 1)
    *next++ = first + std::countr_zero(left);
#endif
}

/// Lists the indices of the keys on the near side of a pivot, and gives how many there are, unless
/// those are over `most`.
std::int64_t find_candidates(const Key* keys, std::int64_t length, bool is_low, Key pivot,
                             std::int64_t most, std::uint32_t* indices) {
  std::uint32_t* next = indices;
  for (std::int64_t i = 0; i < length && next - indices <= most; i += width) {
    const auto is_above = hn::Gt(load_up_to(keys + i, length - i), splat(pivot));
    const auto is_near = is_low ? hn::Not(is_above) : is_above;
    if (!hn::AllFalse(int_tag, is_near))
      append(next, hn::And(is_near, hn::FirstN(int_tag, std::min(length - i, width))), i);
  }
  return next - indices;
}

/// A few keys from the end of a long row are chosen among the few that pass a pivot. False if that
/// leaves too many or too few.
bool select_among_candidates(const SelectionShape& shape, const Key* keys, Key* spare,
                             std::uint32_t* out) {
  const std::int64_t most = shape.length / 4;
  if (!shape.is_sorted() || shape.length < 16 * width || shape.count() > most / 4) return false;
  const bool is_low = shape.kind == SelectionKind::Smallest;
  auto* const indices = reinterpret_cast<std::uint32_t*>(spare);
  SelectionShape own = shape;
  own.length = find_candidates(keys, shape.length, is_low,
                               choose_pivot(keys, shape.length, shape.kth), most, indices);
  if (own.length > most || own.length < shape.count()) return false;
  if (!is_low) own.kth = own.length - shape.count();
  Key* const candidates = spare + own.length;
  for (std::int64_t i = 0; i < own.length; ++i) candidates[i] = keys[indices[i]];
  cpu::select_keys(own, candidates, candidates + own.length, out);
  for (std::int64_t i = 0; i < shape.count(); ++i) out[i] = indices[out[i]];
  return true;
}

}  // namespace

void write_stable_keys(Dtype dtype, const void* numbers, std::int64_t count, Key* keys) {
  if (dtype == Dtype::Float32)
    return write_float_keys(static_cast<const float*>(numbers), count, keys);
  if (dtype == Dtype::Float16)
    return write_float_keys(static_cast<const Float16*>(numbers), count, keys);
  if (dtype == Dtype::BFloat16)
    return write_float_keys(static_cast<const BFloat16*>(numbers), count, keys);
  write_keys(dtype, numbers, count, keys);
}

void select_keys(const SelectionShape& shape, const Key* keys, Key* spare, std::uint32_t* out) {
  if (select_among_candidates(shape, keys, spare, out)) return;
  const std::int64_t length = shape.length;
  const auto [key, quota] = find_threshold(keys, spare, length, shape.kth);
  Placer placer(shape, quota, out);
  for (std::int64_t i = 0; i < length; i += width) {
    const Ints v = load_up_to(keys + i, length - i);
    auto left = hn::FirstN(int_tag, std::min(length - i, width));
    const auto append_up_to = [&](std::int64_t end) FERRULE_INLINE_LAMBDA {
      const auto taken = hn::And(left, hn::FirstN(int_tag, end));
      if (placer.low != nullptr) append(placer.low, hn::And(taken, hn::Lt(v, splat(key))), i);
      if (placer.high != nullptr) append(placer.high, hn::And(taken, hn::Gt(v, splat(key))), i);
    };
    const auto ties = hn::And(left, hn::Eq(v, splat(key)));
    if (hn::AllFalse(int_tag, ties)) {
      append_up_to(width);
    } else if (hn::CountTrue(int_tag, ties) == 1) {
      const std::int64_t lane = hn::FindFirstTrue(int_tag, ties);
      append_up_to(lane);
      placer.place(key, key, i + lane);
      left = hn::AndNot(hn::FirstN(int_tag, lane), left);
      append_up_to(width);
    } else {
      for (std::int64_t j = i; j < std::min(i + width, length); ++j) placer.place(keys[j], key, j);
    }
  }
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(write_stable_keys);
FERRULE_DISPATCH(select_keys);
#endif
