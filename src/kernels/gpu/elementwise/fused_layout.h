// Which variant of a fused program a launch gets, and in what order it takes its axes.
//
// A variant depends on which axes are contiguous and which broadcast, and not on addresses. Sizes
// matter only at a few bounds: where thousands of lines are short or odd, where rows outgrow a
// team's registers, where a Scatter has many updates for its table, and beyond 2^30 elements.
//
// Note [Folding]
// Along a short or an odd axis chunks would not be whole. So it is *folded* together with the next
// one or two, and the lanes lie along their product. Operands that are contiguous over all of them
// then move in vectors. The others, such as a bias that broadcasts along one, are *Folded*: each
// lane divides its position to find its element.
//
// Down columns the fastest axis may even be a reduced one, as the channels of a GroupNorm's group
// are. It is folded with the kept axis next to it, and reduced only when the parts are merged.
#pragma once

#include <cstdint>

#include "kernels/gpu/elementwise/fused_variant.h"

namespace ferrule::detail {

/// A variant, and the axes of a launch in the order that it takes them, fastest first. The lanes
/// lie along an outer axis if it `has_row_lanes`, and otherwise along an inner one. For Tiles the
/// inner axes are x and y.
struct FusedLayout {
  FusedVariant variant;
  Axes outer;
  Axes inner;
  Axes folded;  ///< The first stands for them all in the lists above.

  [[nodiscard]] int lane_axis() const {
    return (variant.has_row_lanes() ? outer : inner)[variant.lane_axis];
  }
};

/// All the axes, in the order of a dense array's elements.
Axes from_last_axis(const FusedLaunch& launch);
OffsetWidth offset_width(const FusedLaunch& launch);
/// From the first element of a Scatter's table to its last. 0 if some lie before the first.
std::int64_t table_reach(const FusedLaunch& launch, int slot);
FusedLayout choose_layout(const ProgramTraits& traits, const FusedLaunch& launch);
/// For several passes: how many threads it takes to keep a row in registers.
std::int64_t count_holders(const ProgramTraits& traits, const FusedLaunch& launch,
                           const FusedLayout& layout);

}  // namespace ferrule::detail
