#include "kernels/cpu/sort/short_sort.h"

#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/sort/short_sort.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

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
FERRULE_DISPATCH(order_by_counting);
#endif
