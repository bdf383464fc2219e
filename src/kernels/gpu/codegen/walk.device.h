// From a flat index to the offsets of several strided operands, with no division instruction.
#pragma once

#include "ferrule/gpu/backend.h"

namespace ferrule::shader {

/// `Offset` is int32 or int64.
template <typename Offset, int Operands>
struct Offsets {
  Offset of[Operands];
};

template <typename Offset, int Operands>
struct Axis {
  Offset size;
  Word<Offset> multiplier;  ///< With `shift`, divides any index that is not negative by `size`.
  Offset shift;
  Offset strides[Operands];

  /// Takes this axis out of `index` and returns the position along it.
  FERRULE_FUNCTION Offset take(FERRULE_THREAD Offset& index) FERRULE_CONSTANT {
    const Word<Offset> whole = index;
    index = (math::multiply_high(whole, multiplier) + whole) >> int(shift);
    return Offset(whole) - index * size;
  }

  FERRULE_FUNCTION void move(FERRULE_THREAD Offsets<Offset, Operands>& offsets,
                             Offset position) FERRULE_CONSTANT {
#pragma unroll
    for (int i = 0; i < Operands; ++i) offsets.of[i] += position * strides[i];
  }
};

/// The host's ParameterBlock writes this. Axis 0 varies fastest.
template <typename Offset, int Operands, int Capacity>
struct alignas(8) Walk {
  Offset rank;   ///< At least 1.
  Offset count;  ///< Of points.
  Axis<Offset, Operands> axes[Capacity];

  /// Moves `offsets` to the point `index`, and returns its position along axis 0.
  FERRULE_FUNCTION Offset move(FERRULE_THREAD Offsets<Offset, Operands>& offsets,
                               Offset index) FERRULE_CONSTANT {
    const Offset first = Capacity == 1 ? index : axes[0].take(index);
    axes[0].move(offsets, first);
    move_from(1, offsets, index);
    return first;
  }

  /// The same, but it returns the position along that axis: 0 or 1.
  template <int Wanted>
  FERRULE_FUNCTION Offset move_along(FERRULE_THREAD Offsets<Offset, Operands>& offsets,
                                     Offset index) FERRULE_CONSTANT {
    const Offset first = move(offsets, index);
    if constexpr (Wanted == 0) {
      return first;
    } else {
      axes[0].take(index);
      return axes[1].take(index);
    }
  }

  /// Moves `offsets` by an index over the axes from `first_axis` on.
  FERRULE_FUNCTION void move_from(int first_axis, FERRULE_THREAD Offsets<Offset, Operands>& offsets,
                                  Offset index) FERRULE_CONSTANT {
    if constexpr (Capacity > 1) {
      // Unrolled, each stride is an operand of its instruction, and needs no load.
#pragma unroll
      for (int i = first_axis; i < Capacity; ++i) {
        if (i >= int(rank)) break;
        axes[i].move(offsets, axes[i].take(index));
      }
    }
  }
};

/// The thread's number in a grid that extends along x alone.
template <typename Offset>
FERRULE_FUNCTION Offset flat_thread_index(Context context) {
  return Offset(context.group_index().x) * Offset(context.group_size().x) +
         Offset(context.thread_index().x);
}

}  // namespace ferrule::shader
