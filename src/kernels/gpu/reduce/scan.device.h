// A scan along one axis of a dense array. A team takes a line, and each member a few
// neighbouring positions of it at a time.
//
// A long line is cut as in Note [Split reductions], but the second dispatch has the same parts as
// the first, and each starts from the totals of those before it.
#pragma once

#include "ferrule/gpu/fused.h"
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

/// Stores 32 bytes for each lane of a warp, where two lanes are neighbours in memory, and `is_odd`
/// is the later. A store moves 16, so they trade halves, and then fill a whole sector each time.
template <typename T>
FERRULE_FUNCTION void store_in_pairs(Context context, FERRULE_DEVICE T* out,
                                     Vector<T, scan_lanes> values, bool is_odd) {
  constexpr int half_lanes = scan_lanes / 2;
  Vector<T, half_lanes> first;
  Vector<T, half_lanes> second;
#pragma unroll
  for (int i = 0; i < half_lanes; ++i) {
    const T low = values.lanes[i];
    const T high = values.lanes[half_lanes + i];
    const T traded = context.shuffle_xor(is_odd ? low : high, 1);
    first.lanes[i] = is_odd ? traded : low;
    second.lanes[i] = is_odd ? high : traded;
  }
  out -= is_odd ? half_lanes : 0;
  store_vector(out, first);
  store_vector(out + scan_lanes, second);
}

/// Where a scan gets its values.
template <typename T>
struct ScanInput {
  FERRULE_DEVICE const T* data;

  FERRULE_FUNCTION Vector<T, scan_lanes> load(int64 first, int64 step, int count,
                                              bool is_whole) const {
    return is_whole ? load_vector<scan_lanes>(data + first)
                    : load_lanes<scan_lanes>(data, first, step, count);
  }
};

/// The same for values that a fused program computes. Its inner walk is over single elements, and
/// its lanes lie along the scan.
template <typename Program>
struct ScanPrologue {
  typename Program::Buffers buffers;
  FERRULE_CONSTANT typename Program::Parameters& parameters;

  FERRULE_FUNCTION auto load(int64 first, int64, int count, bool is_whole) const {
    typename Program::Chunk chunk = {};
    if (count > 0) {
      typename Program::Place place = {{}, count, is_whole};
      parameters.inner.move(place.offsets, typename Program::Offset(first));
      typename Program::Row row;
      load_chunk<Program, 0, true>(chunk, buffers, place, parameters);
      finish_chunk<Program, 0, true>(chunk, row, buffers, place, parameters);
    }
    return Program::result(chunk, parameters);
  }
};

template <typename T>
FERRULE_FUNCTION Vector<T, scan_lanes> reversed(Vector<T, scan_lanes> values) {
  Vector<T, scan_lanes> result;
#pragma unroll
  for (int i = 0; i < scan_lanes; ++i) result.lanes[i] = values.lanes[scan_lanes - 1 - i];
  return result;
}

/// The neighbouring positions that a member has at one time, of which `count` exist.
template <typename Op, Along Direction, typename T>
struct ScanPart {
  using Total = Wide<T>;

  int64 at;  ///< Of the one that comes first in memory.
  int count;
  bool is_whole;
  Vector<Total, scan_lanes> values;  ///< In the scan's order. The others are the identity.

  /// The line starts at `origin`, and has `length` positions. It is `padded` at its beginning, so
  /// that all its whole parts are aligned, and `first` counts that padding.
  template <typename Input>
  FERRULE_FUNCTION ScanPart(Input input, int64 origin, int64 length, int64 first,
                            FERRULE_CONSTANT ScanParameters& sizes) {
    if (sizes.padding != 0)
      first -= (sizes.reverse ? -(origin + length) : origin) & (scan_lanes - 1);
    const int64 begin = first < 0 ? 0 : first;
    const int64 end = smaller(first + scan_lanes, length);
    at = origin + (sizes.reverse ? length - end : begin) * sizes.inner;
    count = end > begin ? int(end - begin) : 0;
    is_whole = sizes.aligned && count == scan_lanes;
    const Vector<T, scan_lanes> loaded = input.load(at, sizes.inner, count, is_whole);
#pragma unroll
    for (int i = 0; i < scan_lanes; ++i) {
      values.lanes[i] = Op::template identity<Total>();
      if (i < count) values.lanes[i] = loaded.wide(i);
    }
    if (sizes.reverse) values = reversed(values);
  }

  FERRULE_FUNCTION Total total() const {
    Total own = values.lanes[0];
#pragma unroll
    for (int i = 1; i < scan_lanes; ++i) own = Op::apply(own, values.lanes[i]);
    return own;
  }

  /// `running` is the total before them. The whole threadgroup calls it together.
  FERRULE_FUNCTION void store(Team<Direction> team, FERRULE_DEVICE T* out, Total running,
                              FERRULE_CONSTANT ScanParameters& sizes) const {
    Vector<Total, scan_lanes> results;
#pragma unroll
    for (int i = 0; i < scan_lanes; ++i) {
      results.lanes[i] = running;
      running = Op::apply(running, values.lanes[i]);
      if (sizes.inclusive) results.lanes[i] = running;
    }
    if (sizes.reverse) results = reversed(results);
    if constexpr (Direction == Along::X && sizeof(T) == 4) {
      if (team.size() > 1 && team.context.ballot(is_whole) == ~0U) {
        return store_in_pairs(team.context, out + at, narrow<T>(results),
                              team.member() % 2 != sizes.reverse);
      }
    }
    if (is_whole) {
      store_vector(out + at, narrow<T>(results));
    } else {
      store_lanes(out, at, int64(sizes.inner), count, narrow<T>(results));
    }
  }
};

template <typename Op, Along Direction, typename T, typename Shared, typename Input>
FERRULE_FUNCTION void scan(Context context, FERRULE_SHARED Shared& memory, Input input,
                           FERRULE_DEVICE T* out, FERRULE_DEVICE uint8* scratch,
                           FERRULE_CONSTANT ScanParameters& sizes) {
  using Total = Wide<T>;
  const Team<Direction> team = {context};
  const Phase phase = sizes.split.phase;
  const int64 line = team.template index_in_grid<int64>();
  const int64 origin = line / sizes.inner * sizes.length * sizes.inner + line % sizes.inner;
  const int64 begin = context.group_index().y * sizes.split.span;
  const int64 end = smaller(begin + sizes.split.span, int64(sizes.length + sizes.padding));
  auto partials = reinterpret_cast<FERRULE_DEVICE Total*>(scratch);

  Total carry = Op::template identity<Total>();
  if (phase == Phase::Merge)
    carry = total_of_earlier_parts<Op, Direction, Total>(team, memory, partials, line, sizes.lines);
#pragma unroll 1
  for (int64 round = begin; round < end; round += team.size() * scan_lanes) {
    const ScanPart<Op, Direction, T> part(input, origin, line < sizes.lines ? sizes.length : 0,
                                          round + team.member() * scan_lanes, sizes);
    if (phase == Phase::Parts) {
      carry = Op::apply(carry, part.total());
      continue;
    }
    const Prefix<Total> prefix = scan_team<Op>(team, part.total(), memory);
    part.store(team, out, Op::apply(carry, prefix.before), sizes);
    carry = Op::apply(carry, prefix.total);
  }
  if (phase != Phase::Parts) return;
  carry = scan_team<Op>(team, carry, memory).total;
  if (line < sizes.lines && team.member() == 0)
    partials[context.group_index().y * sizes.lines + line] = carry;
}

}  // namespace ferrule::shader
