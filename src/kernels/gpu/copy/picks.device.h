// What the indices of a fused program's Gather or Scatter pick, and the Gather itself.
#pragma once

#include "ferrule/gpu/ops.h"
#include "ferrule/gpu/places.h"

namespace ferrule::shader {

/// Where an index that is out of range is reported.
struct FaultSlot {
  FERRULE_DEVICE int64* slot;
  uint64 is_wanted;

  FERRULE_FUNCTION void report(int64 index) const {
    if (is_wanted != 0) *slot = index;
  }
};
struct NoFaultSlot {
  FERRULE_FUNCTION void report(int64) const {}
};

/// How far the indices move each lane, once they are clamped. `Count` is 1 where they are the same
/// in all lanes, and then the lanes move as they would with no indices: in one vector.
template <typename Offset, int Count>
struct Picks {
  Offset offsets[Count];
  bool outside[Count];

  /// `axis` has a size and then a stride. Only the first `lanes` of `given` count.
  template <typename T, int Lanes, typename Faults>
  FERRULE_FUNCTION void move(Vector<T, Lanes> given, int lanes, FERRULE_CONSTANT uint64* axis,
                             Faults faults) {
    using Signed = typename Choice<sizeof(T) == 8, int64, Offset>::Type;
    const Signed size = Signed(axis[0]);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const bool from_end = is_negative(given.lanes[i]);
      Signed index = Signed(given.lanes[i]) + (from_end ? size : 0);
      if (Word<Signed>(index) >= Word<Signed>(size)) {
        if (i < lanes) faults.report(given.lanes[i]);
        index = from_end ? 0 : size - 1;
        outside[i] = true;
      }
      offsets[i] += Offset(index) * Offset(axis[1]);
    }
  }
};

template <typename T>
FERRULE_FUNCTION T not_a_number() {
  const float nan = bit_cast<float>(0x7fc00000);
  if constexpr (is_half<T>) {
    return {uint16(is_same<T, Float16> ? 0x7e00 : 0x7fc0)};
  } else if constexpr (is_complex<T>) {
    return {nan, nan};
  } else {
    return nan;
  }
}

/// With `Fills`, an index that was out of range gives NaN.
template <bool Whole, Access How, int Lanes, bool Fills, typename T, typename Place,
          typename Parameters, typename Offset, int Count>
FERRULE_FUNCTION Vector<T, Lanes> gather(FERRULE_DEVICE const T* table, int slot, Place place,
                                         FERRULE_CONSTANT Parameters& parameters,
                                         Picks<Offset, Count> picks) {
  Vector<T, Lanes> values = {};
  if constexpr (Fills) values = repeat<Lanes>(not_a_number<T>());
  if constexpr (Count == 1) {
    place.offsets.of[slot] += picks.offsets[0];
    if (!Fills || !picks.outside[0])
      values = read<Whole, How, Lanes>(table, slot, place, parameters);
  } else {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      T value = values.get(i);
      if ((Whole || i < place.lanes) && (!Fills || !picks.outside[i]))
        value = table[offset_of<How>(slot, i, place, parameters) + picks.offsets[i]];
      values.set(i, value);
    }
  }
  return values;
}

}  // namespace ferrule::shader
