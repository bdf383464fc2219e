#include "kernels/cpu/reduce/running_sums.h"

#include "base/sizes.h"
#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/reduce/running_sums.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/elementwise/ops-inl.h"
#include "kernels/cpu/support.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

namespace {

constexpr std::int64_t width = lanes<double>;

using math::Doubles;

/// As `load_up_to` and `store_up_to`, for a vector of doubles.
template <typename T>
HWY_INLINE Doubles load_doubles(const T* from, std::int64_t count = width) {
  if constexpr (std::is_same_v<T, double>) {
    return load_up_to(from, count);
  } else if constexpr (std::is_same_v<T, float>) {
    return hn::PromoteTo(math::double_tag, load_lanes(math::half_of_floats, from, count));
  } else {
    return math::lower_doubles(load_up_to(from, std::min(count, width)));
  }
}

template <typename T>
HWY_INLINE void store_doubles(Doubles v, T* to, std::int64_t count = width) {
  if constexpr (std::is_same_v<T, double>) {
    store_up_to(v, to, count);
  } else if constexpr (std::is_same_v<T, float>) {
    store_lanes(hn::DemoteTo(math::half_of_floats, v), math::half_of_floats, to, count);
  } else {
    store_up_to(math::to_floats(v, v), to, std::min(count, width));
  }
}

/// Moves each lane up by so many, and zeros in.
HWY_INLINE Doubles shifted(Doubles v, std::int64_t by) {
  const auto earlier = hn::And(hn::Iota(Tag<std::int64_t>(), -by), splat(width - 1));
  return hn::IfThenZeroElse(hn::FirstN(math::double_tag, by),
                            hn::TableLookupLanes(v, hn::IndicesFromVec(math::double_tag, earlier)));
}

enum class Run : std::uint8_t { Forward, Reverse, NonTemporal };

/// Several vectors go side by side, as each is one long chain of steps. Gives the last sum.
template <int Count, Run How, typename T>
HWY_INLINE Doubles add_vectors(const T* from, T* to, Doubles before, bool inclusive) {
  constexpr std::int64_t step = How == Run::Reverse ? -width : width;
  const auto ordered = [](Doubles v) FERRULE_INLINE_LAMBDA HWY_ATTR {
    return How == Run::Reverse ? hn::Reverse(math::double_tag, v) : v;
  };
  const auto last_lane = hn::IndicesFromVec(math::double_tag, splat(width - 1));
  FERRULE_UNROLL
  for (std::int64_t i = 0; i < Count; i += line_bytes / sizeof(T) / width)
    prefetch(from + i * step, 512 / width * step);
  Doubles sums[Count];
  FERRULE_UNROLL
  for (int i = 0; i < Count; ++i) sums[i] = ordered(load_doubles(from + i * step));
  FERRULE_UNROLL
  for (std::int64_t back = 1; back < width; back *= 2) {
    FERRULE_UNROLL
    for (Doubles& sum : sums) sum = hn::Add(sum, shifted(sum, back));
  }
  FERRULE_UNROLL
  for (int i = 0; i < Count; ++i) {
    if constexpr (How == Run::NonTemporal) {
      hn::Stream(hn::DemoteTo(math::half_of_floats, hn::Add(before, sums[i])), math::half_of_floats,
                 to + i * step);
    } else {
      store_doubles(ordered(hn::Add(before, inclusive ? sums[i] : shifted(sums[i], 1))),
                    to + i * step);
    }
    before = hn::Add(before, hn::TableLookupLanes(sums[i], last_lane));
  }
  return before;
}

template <Run How, typename T>
double add_along(const T* from, T* to, std::int64_t count, double total, bool inclusive = true) {
  // Measured on Zen 4.
  constexpr int side_by_side = vector_registers / (is_half_type<T> ? 16 : 4);
  const auto place = [&](std::int64_t done, std::int64_t length) {
    return How == Run::Reverse ? count - done - length : done;
  };
  Doubles before = splat(total);
  std::int64_t i = 0;
  for (; i + side_by_side * width <= count; i += side_by_side * width) {
    const std::int64_t at = place(i, width);
    before = add_vectors<side_by_side, How>(from + at, to + at, before, inclusive);
  }
  for (; i + width <= count; i += width)
    before = add_vectors<1, How>(from + place(i, width), to + place(i, width), before, inclusive);
  for (total = hn::GetLane(before); i < count; ++i) {
    const double earlier = std::exchange(total, total + convert<double>(from[place(i, 1)]));
    to[place(i, 1)] = convert<T>(inclusive ? total : earlier);
  }
  return total;
}

double add_non_temporal(const float* from, float* to, std::int64_t count, double total) {
  // No vector of fewer than 16 bytes has a non-temporal store.
  if constexpr (width >= 4) {
    if (bytes_to_boundary(to, width * sizeof(float)) == 0 && count % width == 0)
      return add_along<Run::NonTemporal>(from, to, count, total);
  }
  alignas(line_bytes) std::array<float, 256> sums;
  for (std::int64_t done = 0; done < count; done += std::ssize(sums)) {
    const std::int64_t length = std::min<std::int64_t>(std::ssize(sums), count - done);
    total = add_along<Run::Forward>(from + done, sums.data(), length, total);
    copy_non_temporal(reinterpret_cast<std::byte*>(to + done),
                      reinterpret_cast<const std::byte*>(sums.data()),
                      length * std::int64_t{sizeof(float)});
  }
  return total;
}

template <typename T>
void scan_down(const ScanShape& scan, Rows<const T> from, Rows<T> to, TileSize size,
               double* totals) {
  const ScanOp op = scan.op;
  const bool inclusive = scan.inclusive;
  for (std::int64_t row = 0; row < size.rows; ++row) {
    for (std::int64_t at = 0; at < size.columns; at += width) {
      // The processor does not foresee the start of a short run.
      prefetch(from[row] + at, 4 * from.stride);
      prefetch(to[row] + at, 4 * to.stride);
      const Doubles before = load(totals + at);
      const Doubles x = load_doubles(from[row] + at, size.columns - at);
      const Doubles after = op == ScanOp::Sum       ? hn::Add(before, x)
                            : op == ScanOp::Product ? hn::Mul(before, x)
                            : op == ScanOp::Max     ? on_vectors<MapOp::Maximum>(before, x)
                                                    : on_vectors<MapOp::Minimum>(before, x);
      store(after, totals + at);
      store_doubles(inclusive ? after : before, to[row] + at, size.columns - at);
    }
  }
}

}  // namespace

double running_sums(const ScanShape& scan, const void* from, void* to, std::int64_t count,
                    double total, bool is_non_temporal) {
  if (is_non_temporal)
    return add_non_temporal(static_cast<const float*>(from), static_cast<float*>(to), count, total);
  return visit_float(scan.dtype, [&]<typename T>(std::type_identity<T>) {
    return (scan.reverse ? add_along<Run::Reverse, T>
                         : add_along<Run::Forward, T>)(static_cast<const T*>(from),
                                                       static_cast<T*>(to), count, total,
                                                       scan.inclusive);
  });
}

void running_column_totals(const ScanShape& scan, const void* from, void* to, std::int64_t stride,
                           TileSize size, double* totals) {
  visit_real(scan.dtype, [&]<typename T>(std::type_identity<T>) {
    scan_down<T>(scan, {static_cast<const T*>(from), stride}, {static_cast<T*>(to), stride}, size,
                 totals);
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(running_sums);
FERRULE_DISPATCH(running_column_totals);
#endif
