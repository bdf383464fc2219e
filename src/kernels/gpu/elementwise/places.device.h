// Where a chunk of a fused program is, and how its operands are read and written there.
#pragma once

#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/vector.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// How an operand's elements lie along the lanes of a whole chunk. For Folded see Note [Folding].
enum class Access { Adjacent, Same, Strided, Folded };

/// A chunk with no lanes lies outside the domain.
template <typename Offset, int Operands>
struct Place {
  Offsets<Offset, Operands> offsets;
  int lanes;
  bool whole;
  Offset position;  ///< Of its first lane, along the lane axis.
  Offset index;     ///< In the inner walk.

  template <int Lanes>
  FERRULE_FUNCTION void measure(FERRULE_CONSTANT Chunking& chunking, Offset chunk) {
    whole = chunk < Offset(chunking.whole_chunks);
    lanes = chunk < Offset(chunking.long_chunks) ? chunking.long_lanes : chunking.short_lanes;
    position = Offset(chunking.lane_step) == 1 ? chunk * Lanes : chunk;
  }

  /// Note [Peeling]
  /// Long rows of an odd length each start at another distance from an aligned address. So the
  /// *head* of a row, up to where operand `slot` is aligned, is a chunk of its own: the last. Whole
  /// chunks follow it in memory. The Chunking is that of an aligned row, but `long_lanes` is how
  /// far the operand itself is past alignment, and `long_chunks` is 0 if the others are not as far.
  template <int Lanes, typename Parameters>
  FERRULE_FUNCTION void peel(int slot, Offset chunk, FERRULE_CONSTANT Parameters& parameters) {
    FERRULE_CONSTANT Chunking& chunking = parameters.chunking;
    const Offset length = Offset(chunking.whole_chunks) * Lanes + chunking.short_lanes;
    const Offset head = -(offsets.of[slot] + chunking.long_lanes) & (Lanes - 1);
    const bool is_head = chunk == parameters.inner.count - 1;
    position = is_head ? 0 : head + chunk * Lanes;
    const Offset left = is_head ? head : length - position;
    lanes = left < 0 ? 0 : int(smaller<Offset>(left, Lanes));
    whole = left >= Lanes && chunking.long_chunks != 0;
#pragma unroll
    for (int i = 0; i < Operands; ++i) offsets.of[i] += position * parameters.lane_strides[i];
  }

  FERRULE_FUNCTION Offset position_of(int lane, FERRULE_CONSTANT Chunking& chunking) const {
    return position + lane * Offset(chunking.lane_step);
  }
};

/// How far operand `slot` moves along the folded axes, up to that position of the lane axis.
template <typename Offset, int Operands, int Axes>
FERRULE_FUNCTION Offset unfold(FERRULE_CONSTANT Walk<Offset, Operands, Axes>& fold, int slot,
                               Offset position) {
  Offset offset = 0;
#pragma unroll
  for (int i = 0; i < Axes - 1; ++i)
    offset += fold.axes[i].take(position) * fold.axes[i].strides[slot];
  return offset + position * fold.axes[Axes - 1].strides[slot];
}

template <Access How, typename Offset, int Operands, typename Parameters>
FERRULE_FUNCTION Offset offset_of(int slot, int lane, Place<Offset, Operands> place,
                                  FERRULE_CONSTANT Parameters& parameters) {
  const Offset first = place.offsets.of[slot];
  if constexpr (How == Access::Same) {
    return first;
  } else if constexpr (How == Access::Folded) {
    return first + unfold(parameters.fold, slot, place.position_of(lane, parameters.chunking));
  } else {
    return first + lane * parameters.lane_strides[slot];
  }
}

template <bool Whole, Access How, int Lanes, typename T, typename Place, typename Parameters>
FERRULE_FUNCTION Vector<T, Lanes> read(FERRULE_DEVICE const T* data, int slot, Place place,
                                       FERRULE_CONSTANT Parameters& parameters) {
  const auto offset = place.offsets.of[slot];
  if constexpr (How == Access::Same) {
    return repeat<Lanes>(data[offset]);
  } else if constexpr (Whole && How == Access::Adjacent) {
    return load_vector<Lanes>(data + offset);
  } else {
    Vector<T, Lanes> values = {};
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      T value = T();
      if (Whole || i < place.lanes) value = data[offset_of<How>(slot, i, place, parameters)];
      values.set(i, value);
    }
    return values;
  }
}

template <bool Whole, Access How, int Lanes, typename T, typename Place, typename Parameters>
FERRULE_FUNCTION void write(FERRULE_DEVICE T* data, int slot, Place place,
                            FERRULE_CONSTANT Parameters& parameters, Vector<T, Lanes> values) {
  if constexpr (Whole && How == Access::Adjacent) {
    store_vector(data + place.offsets.of[slot], values);
  } else {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      if (Whole || i < place.lanes)
        data[offset_of<How>(slot, i, place, parameters)] = values.get(i);
    }
  }
}

/// The offsets that `read` would use, counted from the scalar `first`.
template <Access How, typename T, int Lanes, typename Place, typename Parameters>
FERRULE_FUNCTION Vector<T, Lanes> indices(int first, int slot, Place place,
                                          FERRULE_CONSTANT Parameters& parameters) {
  Vector<T, Lanes> values;
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    values.lanes[i] =
        T(parameters.scalars[first] + int64(offset_of<How>(slot, i, place, parameters)));
  }
  return values;
}

/// A Row value as an Element instruction sees it.
template <int Lanes, typename T, int RowLanes>
FERRULE_FUNCTION Vector<T, Lanes> spread(Vector<T, RowLanes> value) {
  if constexpr (Lanes == RowLanes) {
    return value;
  } else {
    return repeat<Lanes>(value.get(0));
  }
}

}  // namespace ferrule::shader
