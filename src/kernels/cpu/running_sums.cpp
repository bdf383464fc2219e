#include "kernels/cpu/running_sums.h"

#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/running_sums.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/copy.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

double add_along(const float* from, float* to, std::int64_t count, double total) {
  constexpr std::int64_t width = lanes<double>;
  constexpr std::int64_t fetched_ahead = 512;
  const Tag<double> tag;
  const hn::Rebind<float, Tag<double>> narrow_tag;
  const auto lane = hn::Iota(Tag<std::int64_t>(), 0);
  const auto last_lane = hn::IndicesFromVec(tag, splat(width - 1));
  Vector<double> before = splat(total);
  std::int64_t i = 0;
  for (; i + width <= count; i += width) {
    prefetch(from + i, fetched_ahead);
    Vector<double> sums = hn::PromoteTo(tag, hn::LoadU(narrow_tag, from + i));
    FERRULE_UNROLL
    for (std::int64_t back = 1; back < width; back *= 2) {
      const auto earlier =
          hn::IndicesFromVec(tag, hn::And(hn::Sub(lane, splat(back)), splat(width - 1)));
      sums = hn::Add(
          sums, hn::IfThenZeroElse(hn::FirstN(tag, back), hn::TableLookupLanes(sums, earlier)));
    }
    hn::StoreU(hn::DemoteTo(narrow_tag, hn::Add(before, sums)), narrow_tag, to + i);
    before = hn::Add(before, hn::TableLookupLanes(sums, last_lane));
  }
  for (total = hn::GetLane(before); i < count; ++i) to[i] = static_cast<float>(total += from[i]);
  return total;
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(add_along);

double running_sums(const float* from, float* to, std::int64_t count, double total, bool streams) {
  const auto add = HWY_DYNAMIC_DISPATCH(add_along);
  if (!streams) return add(from, to, count, total);
  alignas(64) std::array<float, 256> sums;
  for (std::int64_t done = 0; done < count; done += std::ssize(sums)) {
    const std::int64_t length = std::min<std::int64_t>(std::ssize(sums), count - done);
    total = add(from + done, sums.data(), length, total);
    stream_run(reinterpret_cast<std::byte*>(to + done),
               reinterpret_cast<const std::byte*>(sums.data()),
               length * std::int64_t{sizeof(float)});
  }
  return total;
}

}  // namespace ferrule::detail::cpu
#endif
