#include "kernels/cpu/sort/quicksort.h"

#include <array>
#include <bit>

#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/sort/quicksort.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr int width = lanes<Key>;
constexpr int most_vectors = vector_registers / 2;
constexpr std::int64_t longest_in_registers = std::int64_t{most_vectors} * width;
constexpr Key last_key = std::numeric_limits<Key>::max();

/// Turns numbers into keys, or keys into numbers.
HWY_INLINE Ints recoded(Dtype dtype, Ints v) {
  if (dtype == Dtype::Float32) return hn::Xor(v, hn::And(hn::ShiftRight<31>(v), splat(last_key)));
  return dtype == Dtype::UInt32 ? hn::Xor(v, splat(~last_key)) : v;
}

void write_numbers(Dtype dtype, const KeyRange& range) {
  for (std::int64_t i = 0; i < range.count; i += width) {
    store_up_to(recoded(dtype, load_up_to(range.keys + i, range.count - i)), range.result + i,
                range.count - i);
  }
}

/// Orders each key and the one whose place differs in the bits of `Flip`. The low bits of a place
/// choose the vector, so that most steps cross no lanes.
template <unsigned Flip, int Count>
HWY_INLINE void order_pairs(Ints (&rows)[Count]) {
  constexpr auto lane_flip = static_cast<Key>(Flip / Count);
  const Ints lane = hn::Iota(int_tag, 0);
  const auto partners = hn::IndicesFromVec(int_tag, hn::Xor(lane, splat(lane_flip)));
  const auto is_later = hn::TestBit(lane, splat<Key>(std::bit_floor(Flip / Count | 1U)));
  FERRULE_UNROLL
  for (int i = 0; i < Count; ++i) {
    const int j = i ^ static_cast<int>(Flip % Count);
    if (j < i) continue;
    const Ints other = lane_flip == 0 ? rows[j] : hn::TableLookupLanes(rows[j], partners);
    const Ints low = hn::Min(rows[i], other);
    const Ints high = hn::Max(rows[i], other);
    if constexpr (lane_flip == 0) {
      rows[i] = low;
      rows[j] = high;
    } else {
      rows[i] = hn::IfThenElse(is_later, high, low);
      if (j != i) rows[j] = hn::TableLookupLanes(hn::IfThenElse(is_later, low, high), partners);
    }
  }
}

/// Batcher's bitonic network, from the step that compares across `Span` keys within runs of `Run`.
template <unsigned Run, unsigned Span, int Count>
HWY_INLINE void run_network(Ints (&rows)[Count]) {
  order_pairs<Span == Run ? Run - 1 : Span / 2>(rows);
  if constexpr (Span > 2) {
    run_network<Run, Span / 2>(rows);
  } else if constexpr (Run < Count * width) {
    run_network<2 * Run, 2 * Run>(rows);
  }
}

template <int Count = most_vectors>
HWY_NOINLINE void sort_in_registers(Dtype dtype, const KeyRange& range) {
  const auto [keys, spare, result, count] = range;
  if constexpr (Count > 2) {
    if (count <= Count / 2 * width) return sort_in_registers<Count / 2>(dtype, range);
  }
  Ints rows[Count];
  FERRULE_UNROLL
  for (int i = 0; i < Count; ++i) {
    const std::int64_t left = std::clamp<std::int64_t>(count - i * width, 0, width);
    rows[i] = hn::IfThenElse(hn::FirstN(int_tag, left), load_up_to(keys + i * width, left),
                             splat(last_key));
  }
  run_network<2, 2>(rows);
  FERRULE_UNROLL
  for (int round = width; round > 1; round /= 2) unzip(rows);
  FERRULE_UNROLL
  for (int i = 0; i < Count; ++i)
    store_up_to(recoded(dtype, rows[i]), result + i * width, count - i * width);
}

using Lanes = hn::Mask<Tag<Key>>;

#if HWY_TARGET <= HWY_AVX3
HWY_INLINE Ints others_first(Ints v, Lanes chosen) { return hn::Compress(v, hn::Not(chosen)); }
HWY_INLINE Ints chosen_last(Ints v, Lanes chosen) {
  return hn::Reverse(int_tag, hn::Compress(v, chosen));
}
#else
// Without an instruction for it, Highway's Compress copies a table to the stack at each call.

/// For each set of lanes, the other lanes and then its own.
alignas(64) constexpr auto lane_orders = [] {
  std::array<std::array<Key, width>, 1 << width> orders{};
  for (int set = 0; set < 1 << width; ++set) {
    int place = 0;
    for (const int is_chosen : {0, 1}) {
      for (int lane = 0; lane < width; ++lane) {
        if ((set >> lane & 1) == is_chosen) orders[set][place++] = lane;
      }
    }
  }
  return orders;
}();

HWY_INLINE Ints chosen_last(Ints v, Lanes chosen) {
  std::uint8_t set[8];
  hn::StoreMaskBits(int_tag, chosen, set);
  return hn::TableLookupLanes(v, hn::SetTableIndices(int_tag, lane_orders[set[0]].data()));
}
HWY_INLINE Ints others_first(Ints v, Lanes chosen) { return chosen_last(v, chosen); }
#endif

/// Moves the keys that are at most `pivot` to the front of the spare array, and the others to its
/// back. Gives the count of the first. There are more than three vectors of them.
std::int64_t partition(const KeyRange& range, Key pivot) {
  const auto [keys, spare, result, count] = range;
  Key* front = spare;
  Key* back = spare + count;
  // Each store also spoils some of the gap between the two.
  const auto move = [&](Ints v, Lanes large, std::int64_t moved) FERRULE_INLINE_LAMBDA {
    const auto larges = static_cast<std::int64_t>(hn::CountTrue(int_tag, large));
    const Ints low = others_first(v, large);
    const Ints high = chosen_last(v, large);
    store(low, front);
    store(high, back - width);
    front += moved - larges;
    back -= larges;
  };
  // The lanes past the odd ones count as small. They follow the true ones, and so land in the gap.
  const std::int64_t odd = count % width;
  Ints v = load(keys);
  auto large = hn::Gt(v, splat(pivot));
  move(v, hn::And(large, hn::FirstN(int_tag, odd)), odd);
  for (std::int64_t i = odd;; i += width) {
    v = load(keys + i);
    large = hn::Gt(v, splat(pivot));
    if (i + width == count) break;
    move(v, large, width);
  }
  const auto smalls = width - static_cast<std::int64_t>(hn::CountTrue(int_tag, large));
  store(hn::IfThenElse(hn::FirstN(int_tag, smalls), others_first(v, large), chosen_last(v, large)),
        front);
  return front + smalls - spare;
}

/// The median of a sample.
Key choose_pivot(const KeyRange& range) {
  std::array<Key, longest_in_registers> sample;
  const std::int64_t size =
      std::clamp<std::int64_t>(range.count / 256, 2 * width - 1, longest_in_registers);
  const std::int64_t step = (range.count / size - 1) | 1;
  for (std::int64_t i = 0; i < size; ++i) sample[i] = range.keys[i * step];
  sort_in_registers(Dtype::Int32, {sample.data(), nullptr, sample.data(), size});
  return sample[size / 2];
}

}  // namespace

void write_keys(Dtype dtype, const void* values, std::int64_t count, Key* keys) {
  const auto* numbers = static_cast<const Key*>(values);
  const Ints largest = splat(dtype == Dtype::Float32 ? std::bit_cast<Key>(infinity) : last_key);
  for (std::int64_t i = 0; i < count; i += width) {
    const Ints v = load_up_to(numbers + i, count - i);
    const auto is_nan = hn::Gt(hn::And(v, splat(last_key)), largest);
    store_up_to(hn::IfThenElse(is_nan, splat(last_key), recoded(dtype, v)), keys + i, count - i);
  }
}

std::int64_t partition_keys(const KeyRange& range, Key pivot) {
  if (range.count > 3 * width) return partition(range, pivot);
  Key* front = range.spare;
  Key* back = range.spare + range.count;
  for (std::int64_t i = 0; i < range.count; ++i)
    *(range.keys[i] <= pivot ? front++ : --back) = range.keys[i];
  return front - range.spare;
}

/// Gives the smaller keys and the larger ones. What it leaves out of both is finished.
std::array<KeyRange, 2> split(Dtype dtype, const KeyRange& range) {
  if (range.count <= longest_in_registers) {
    sort_in_registers(dtype, range);
    return {};
  }
  const Key pivot = choose_pivot(range);
  std::int64_t cut = partition(range, pivot);
  // If none is above the pivot, it may be common, and those that equal it are set apart.
  const bool is_largest = cut == range.count;
  if (is_largest) cut = pivot == ~last_key ? 0 : partition(range, pivot - 1);
  KeyRange upper{range.spare + cut, range.keys + cut, range.result + cut, range.count - cut};
  if (is_largest) {
    write_numbers(dtype, upper);
    upper.count = 0;
  }
  return {{{range.spare, range.keys, range.result, cut}, upper}};
}

void sort_within(Dtype dtype, KeyRange range, int splits) {
  for (; range.count > 0 && splits > 0; --splits) {
    const auto [lower, upper] = split(dtype, range);
    sort_within(dtype, lower, splits - 1);
    range = upper;
  }
  if (range.count == 0) return;
  // The pivots were poor.
  std::sort(range.keys, range.keys + range.count);
  write_numbers(dtype, range);
}

void sort_keys(Dtype dtype, const KeyRange& range) {
  sort_within(dtype, range,
              2 * static_cast<int>(std::bit_width(static_cast<std::uint64_t>(range.count))));
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(write_keys);
FERRULE_DISPATCH(partition_keys);
FERRULE_DISPATCH(sort_keys);
#endif
