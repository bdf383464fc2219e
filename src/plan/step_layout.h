// The axes that a fused step runs over, and where its operands lie along them.
//
// Note [Piecewise loads]
// A step may read a Concatenate, or an array that is padded, with no copy of it. Such a Load has a
// *piece* for each part, which is valid within a box of the domain. The domain is cut at the sides
// of all the boxes, and the program is launched once for each *cell*, with the pieces that hold
// there. So a stencil of rolled arrays is one large launch and a few thin ones.
#pragma once

#include <optional>

#include "plan/plan.h"

namespace ferrule::detail {

struct StepLayout {
  /// An operand, or one piece of it.
  struct Place {
    [[nodiscard]] bool holds_at(const Shape& point) const;

    std::size_t slot;
    EntryId array;  ///< Whose storage it is in.
    Layout layout = {};
    // The box of a piece. Where several hold, the first does.
    Shape starts = {};
    Shape ends = {};
  };

  Shape shape;  ///< The kept axes, then the reduced ones.
  std::size_t kept_rank = 0;
  SmallVector<Place, 8> places;  ///< In the order of their slots.
  /// For each axis, where its cells start and where the last ends. Empty if there are no pieces.
  std::vector<Shape> cuts;
};

/// None unless the operands' runs nest, and any pieces are a few boxes of whole rows.
std::optional<StepLayout> lay_out(const Tape& tape, const FusedStep& fused);

/// Where its input `part` lies in the memory of a Concatenate or a SliceUpdate.
Layout layout_of_part(const Tape& tape, EntryId whole, std::size_t part);

}  // namespace ferrule::detail
