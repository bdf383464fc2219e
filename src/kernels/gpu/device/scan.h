// Running totals along one axis of a dense array. A team takes a line, and each member a few
// neighbouring positions of it at a time.
//
// A long line is cut as in Note [Split reductions], but the second dispatch has the same parts as
// the first, and each starts from the totals of those before it.
#pragma once

#include "ferrule/gpu/ops.h"
#include "ferrule/gpu/team.h"

namespace ferrule::shader {

struct LogAddExp {
  template <typename T>
  static FERRULE_FUNCTION T identity() {
    return lowest<T>();
  }
  template <typename T>
  static FERRULE_FUNCTION T apply(T a, T b) {
    // Equal infinities have no difference.
    return op::Maximum::apply(a, b) + math::log1p(math::exp(a == b ? T(0) : -math::fabs(a - b)));
  }
};

template <typename T>
struct Prefix {
  T before;  ///< Over the members before this one.
  T total;
};

/// The whole threadgroup calls it together.
template <typename Op, Along Direction, typename T, typename Shared>
FERRULE_FUNCTION Prefix<T> scan_team(Team<Direction> team, T value, FERRULE_SHARED Shared& memory) {
  Prefix<T> result = {Op::template identity<T>(), value};
  if (team.size() == 1) return result;
  const Context context = team.context;
  const int spacing = Direction == Along::X ? 1 : team.count();
  const int span = spacing * team.size();
  const int flat = context.thread_index().y * context.group_size().x + context.thread_index().x;
#pragma unroll 1
  for (int mask = spacing; mask < smaller(span, warp_size); mask *= 2) {
    const T other = context.shuffle_xor(result.total, mask);
    if ((flat & mask) != 0) result.before = Op::apply(other, result.before);
    result.total = Op::apply(other, result.total);
  }
  if (span <= warp_size) return result;

  auto slots = reinterpret_cast<FERRULE_SHARED T*>(memory.bytes);
  if (flat % warp_size < spacing)
    slots[flat / warp_size * spacing + flat % warp_size] = result.total;
  context.barrier();
  const int first_warp = Direction == Along::X ? team.index() * span / warp_size : 0;
  result.total = Op::template identity<T>();
#pragma unroll 1
  for (int warp = first_warp; warp < first_warp + span / warp_size; ++warp) {
    if (warp == flat / warp_size) result.before = Op::apply(result.total, result.before);
    const T other = slots[warp * spacing + flat % spacing];
    result.total = Op::apply(result.total, other);
  }
  context.barrier();
  return result;
}

/// What the parts before this threadgroup's add up to.
template <typename Op, Along Direction, typename T, typename Shared>
FERRULE_FUNCTION T total_of_earlier_parts(Team<Direction> team, FERRULE_SHARED Shared& memory,
                                          FERRULE_DEVICE const T* partials, int64 line,
                                          int64 lines) {
  T total = Op::template identity<T>();
  const int parts = line < lines ? team.context.group_index().y : 0;
#pragma unroll 1
  for (int part = team.member(); part < parts; part += team.size()) {
    const T other = partials[part * lines + line];
    total = Op::apply(total, other);
  }
  return scan_team<Op>(team, total, memory).total;
}

template <typename Op, Along Direction, typename T, typename Shared>
FERRULE_FUNCTION void scan(Context context, FERRULE_SHARED Shared& memory,
                           FERRULE_DEVICE const T* input, FERRULE_DEVICE T* out,
                           FERRULE_DEVICE uint8* scratch, FERRULE_CONSTANT ScanParameters& sizes) {
  using Total = Wide<T>;
  const Team<Direction> team = {context};
  const Phase phase = sizes.split.phase;
  const int64 line = team.template index_in_grid<int64>();
  const int64 step = sizes.reverse ? -sizes.inner : sizes.inner;
  const int64 origin =
      (line / sizes.inner * sizes.length + (sizes.reverse ? sizes.length - 1 : 0)) * sizes.inner +
      line % sizes.inner;
  const int64 begin = context.group_index().y * sizes.split.span;
  const int64 end = smaller(begin + sizes.split.span, int64(sizes.length));
  auto partials = reinterpret_cast<FERRULE_DEVICE Total*>(scratch);

  Total carry = Op::template identity<Total>();
  if (phase == Phase::Merge)
    carry = total_of_earlier_parts<Op, Direction, Total>(team, memory, partials, line, sizes.lines);
#pragma unroll 1
  for (int64 round = begin; round < end; round += team.size() * scan_lanes) {
    const int64 first = round + team.member() * scan_lanes;
    const int count = line < sizes.lines ? int(smaller<int64>(end - first, scan_lanes)) : 0;
    const bool is_whole = sizes.aligned && count == scan_lanes;
    const int64 at = origin + first * step;
    const Vector<T, scan_lanes> values = is_whole ? load_vector<scan_lanes>(input + at)
                                                  : load_lanes<scan_lanes>(input, at, step, count);
    Total own = Op::template identity<Total>();
#pragma unroll
    for (int i = 0; i < scan_lanes; ++i) {
      if (i < count) own = Op::apply(own, values.wide(i));
    }
    if (phase == Phase::Parts) {
      carry = Op::apply(carry, own);
      continue;
    }
    const Prefix<Total> prefix = scan_team<Op>(team, own, memory);
    Total running = Op::apply(carry, prefix.before);
    carry = Op::apply(carry, prefix.total);
    Vector<Total, scan_lanes> results;
#pragma unroll
    for (int i = 0; i < scan_lanes; ++i) {
      results.lanes[i] = running;
      running = Op::apply(running, values.wide(i));
      if (sizes.inclusive) results.lanes[i] = running;
    }
    if (is_whole) {
      store_vector(out + at, narrow<T>(results));
    } else {
      store_lanes(out, at, step, count, narrow<T>(results));
    }
  }
  if (phase != Phase::Parts) return;
  carry = scan_team<Op>(team, carry, memory).total;
  if (line < sizes.lines && team.member() == 0)
    partials[context.group_index().y * sizes.lines + line] = carry;
}

}  // namespace ferrule::shader
