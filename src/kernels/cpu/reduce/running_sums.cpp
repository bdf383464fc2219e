#include "kernels/cpu/reduce/running_sums.h"

#include "base/sizes.h"
#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/reduce/running_sums.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

namespace {

constexpr std::int64_t width = lanes<double>;

/// Several vectors go side by side, as each is one long chain of steps. Gives the last sum.
template <int Count, bool IsNonTemporal>
HWY_INLINE Vector<double> add_vectors(const float* from, float* to, Vector<double> before) {
  constexpr std::int64_t prefetch_distance = 512;
  const Tag<double> tag;
  const hn::Rebind<float, Tag<double>> narrow_tag;
  const auto lane = hn::Iota(Tag<std::int64_t>(), 0);
  const auto last_lane = hn::IndicesFromVec(tag, splat(width - 1));
  FERRULE_UNROLL
  for (std::int64_t i = 0; i < Count * width; i += line_bytes / sizeof(float))
    prefetch(from + i, prefetch_distance);
  Vector<double> sums[Count];
  FERRULE_UNROLL
  for (int i = 0; i < Count; ++i)
    sums[i] = hn::PromoteTo(tag, hn::LoadU(narrow_tag, from + i * width));
  FERRULE_UNROLL
  for (std::int64_t back = 1; back < width; back *= 2) {
    const auto earlier =
        hn::IndicesFromVec(tag, hn::And(hn::Sub(lane, splat(back)), splat(width - 1)));
    FERRULE_UNROLL
    for (Vector<double>& sum : sums) {
      sum = hn::Add(sum,
                    hn::IfThenZeroElse(hn::FirstN(tag, back), hn::TableLookupLanes(sum, earlier)));
    }
  }
  FERRULE_UNROLL
  for (int i = 0; i < Count; ++i) {
    const auto results = hn::DemoteTo(narrow_tag, hn::Add(before, sums[i]));
    IsNonTemporal ? hn::Stream(results, narrow_tag, to + i * width)
                  : hn::StoreU(results, narrow_tag, to + i * width);
    before = hn::Add(before, hn::TableLookupLanes(sums[i], last_lane));
  }
  return before;
}

template <bool IsNonTemporal>
double add_along(const float* from, float* to, std::int64_t count, double total) {
  constexpr int side_by_side = vector_registers / 4;  // Measured on Zen 4.
  Vector<double> before = splat(total);
  std::int64_t i = 0;
  for (; i + side_by_side * width <= count; i += side_by_side * width)
    before = add_vectors<side_by_side, IsNonTemporal>(from + i, to + i, before);
  for (; i + width <= count; i += width)
    before = add_vectors<1, IsNonTemporal>(from + i, to + i, before);
  for (total = hn::GetLane(before); i < count; ++i) to[i] = static_cast<float>(total += from[i]);
  return total;
}

}  // namespace

double running_sums(const float* from, float* to, std::int64_t count, double total,
                    bool is_non_temporal) {
  if (!is_non_temporal) return add_along<false>(from, to, count, total);
  // No vector of fewer than 16 bytes has a non-temporal store.
  if constexpr (width >= 4) {
    if (bytes_to_boundary(to, width * sizeof(float)) == 0 && count % width == 0)
      return add_along<true>(from, to, count, total);
  }
  alignas(line_bytes) std::array<float, 256> sums;
  for (std::int64_t done = 0; done < count; done += std::ssize(sums)) {
    const std::int64_t length = std::min<std::int64_t>(std::ssize(sums), count - done);
    total = add_along<false>(from + done, sums.data(), length, total);
    copy_non_temporal(reinterpret_cast<std::byte*>(to + done),
                      reinterpret_cast<const std::byte*>(sums.data()),
                      length * std::int64_t{sizeof(float)});
  }
  return total;
}

void running_column_sums(const float* from, float* to, std::int64_t stride, TileSize size,
                         double* totals, bool inclusive) {
  const hn::Rebind<float, Tag<double>> narrow_tag;
  for (std::int64_t row = 0; row < size.rows; ++row, from += stride, to += stride) {
    std::int64_t at = 0;
    for (; at + width <= size.columns; at += width) {
      // The processor does not foresee the start of a short run.
      prefetch(from + at, 4 * stride);
      prefetch(to + at, 4 * stride);
      const Vector<double> before = load(totals + at);
      const auto after =
          hn::Add(before, hn::PromoteTo(Tag<double>(), hn::LoadU(narrow_tag, from + at)));
      store(after, totals + at);
      hn::StoreU(hn::DemoteTo(narrow_tag, inclusive ? after : before), narrow_tag, to + at);
    }
    for (; at < size.columns; ++at) {
      const double before = totals[at];
      totals[at] += from[at];
      to[at] = static_cast<float>(inclusive ? totals[at] : before);
    }
  }
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(running_sums);
FERRULE_DISPATCH(running_column_sums);
#endif
