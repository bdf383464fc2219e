// The threads that reduce one row together.
#pragma once

#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/vector.h"

namespace ferrule::shader {

/// Which axis of a threadgroup a team lies along; the other axis counts teams. A threadgroup is
/// whole warps. Along x, a team is whole warps or a power of two. Along y, the number of teams is a
/// power of two up to a warp (or they have one member each), and neighbouring threads work for
/// neighbouring teams.
enum class Along { X, Y };

/// Room for a value of each team in each warp.
template <int Bytes>
struct alignas(16) TeamMemory {
  uint8 bytes[Bytes];
};

template <Along Direction>
struct Team {
  Context context;

  FERRULE_FUNCTION int member() const { return pick(context.thread_index(), Along::X); }
  FERRULE_FUNCTION int size() const { return pick(context.group_size(), Along::X); }
  /// Which team of its group this is, and how many there are.
  FERRULE_FUNCTION int index() const { return pick(context.thread_index(), Along::Y); }
  FERRULE_FUNCTION int count() const { return pick(context.group_size(), Along::Y); }

  template <typename Offset>
  FERRULE_FUNCTION Offset index_in_grid() const {
    return Offset(context.group_index().x) * count() + index();
  }

  /// Gives every member, or else only the first, the `Op` of all members' values, lane by lane. The
  /// whole threadgroup calls it together. `Op` is commutative, and has `apply` and `identity`.
  template <typename Op, bool ForAll = true, typename T, int Lanes, int Bytes>
  FERRULE_FUNCTION Vector<T, Lanes> combine(Vector<T, Lanes> value,
                                            FERRULE_SHARED TeamMemory<Bytes>& memory) const {
    if (size() == 1) return value;
    const int spacing = Direction == Along::X ? 1 : count();
    const int span = spacing * size();
    value = combine_in_warp<Op>(value, spacing, span);
    if (span <= warp_size) return value;

    const int flat = context.thread_index().y * context.group_size().x + context.thread_index().x;
    const int lane = flat % warp_size;
    auto slots = reinterpret_cast<FERRULE_SHARED Vector<T, Lanes>*>(memory.bytes);
    if (lane < spacing) slots[flat / warp_size * spacing + lane] = value;
    context.barrier();
    const int slot_count = span / warp_size * spacing;
    const int first_slot = Direction == Along::X ? index() * slot_count : 0;
    const bool takes_part = ForAll || member() * spacing < warp_size;
    value = repeat<Lanes>(Op::template identity<T>());
#pragma unroll 1
    for (int i = lane; takes_part && i < slot_count; i += warp_size) {
      value = merge<Op>(value, Vector<T, Lanes>(slots[first_slot + i]));
    }
    context.barrier();
    return combine_in_warp<Op>(value, spacing, takes_part ? warp_size : 0);
  }

  template <typename Op, typename T, int Lanes>
  static FERRULE_FUNCTION Vector<T, Lanes> merge(Vector<T, Lanes> a, Vector<T, Lanes> b) {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) a.lanes[i] = Op::apply(a.lanes[i], b.lanes[i]);
    return a;
  }

 private:
  static FERRULE_FUNCTION int pick(Index3 index, Along x_if) {
    return Direction == x_if ? index.x : index.y;
  }

  template <typename Op, typename T, int Lanes>
  FERRULE_FUNCTION Vector<T, Lanes> combine_in_warp(Vector<T, Lanes> value, int spacing,
                                                    int span) const {
#pragma unroll 1
    for (int mask = spacing; mask < smaller(span, warp_size); mask *= 2) {
      value = merge<Op>(value, context.shuffle_xor(value, mask));
    }
    return value;
  }
};

/// The part of a row that a threadgroup reads: see Note [Split reductions].
template <typename Offset>
struct Range {
  Offset begin;
  Offset end;
};

template <typename Offset>
FERRULE_FUNCTION Range<Offset> range_of(Context context, Split split, Offset length) {
  const Offset begin = Offset(context.group_index().y) * Offset(split.span);
  return {begin, split.phase == Phase::Merge ? 0 : smaller(length, begin + Offset(split.span))};
}

/// Turns the members' totals into the team's, through `partials` if the row is split. Those are
/// laid out by part and then by row. A team with `row` past the last one touches none.
template <typename Op, bool ForAll = true, Along Direction, typename T, int Lanes, int Bytes,
          typename Offset>
FERRULE_FUNCTION Vector<T, Lanes> settle(Team<Direction> team, Vector<T, Lanes> total,
                                         FERRULE_SHARED TeamMemory<Bytes>& memory, Split split,
                                         FERRULE_DEVICE uint8* partials, Offset row, Offset rows) {
  auto slots = reinterpret_cast<FERRULE_DEVICE Vector<T, Lanes>*>(partials);
  if (split.phase == Phase::Merge && row < rows) {
#pragma unroll 2
    for (int part = team.member(); part < split.parts; part += team.size()) {
      total = team.template merge<Op>(total, Vector<T, Lanes>(slots[part * rows + row]));
    }
  }
  total = team.template combine<Op, ForAll>(total, memory);
  if (split.phase == Phase::Parts && row < rows && team.member() == 0) {
    slots[team.context.group_index().y * rows + row] = total;
  }
  return total;
}

}  // namespace ferrule::shader
