// How a fused kernel's domain reaches an array through the views between them.
//
// Note [Squeezed axes]
// Fusion looks only at axes longer than 1. Adding, dropping or moving an axis of size 1 then
// changes nothing, and whether a reduction keeps its axes does not matter. Which axes have size 1
// is part of a plan's key.
#pragma once

#include <optional>
#include <vector>

#include "graph/layout.h"
#include "plan/tape.h"

namespace ferrule::detail {

/// A view node, or else a broadcast, which needs none.
struct PathStep {
  EntryId view = no_entry;
  AxisMask added = 0;  ///< The squeezed axes of the broadcast's result that its input lacks.

  friend bool operator==(const PathStep&, const PathStep&) = default;
};

/// From the domain to the array: the view that was applied last comes first.
using Path = SmallVector<PathStep, 2>;

/// Keeps the sizes or strides of the axes that are longer than 1.
Shape squeeze(const Shape& values, AxisMask unit_axes);
/// The same for a set of the axes of `node`.
AxisMask squeeze(AxisMask axes, const Node& node);
/// Puts a stride of 0 at each axis in `added`.
Strides with_zero_strides(const Strides& strides, AxisMask added);

/// The squeezed axes of `result` along which `input` is repeated when it is broadcast to it.
AxisMask broadcast_axes(const Node& input, const Node& result);

/// The layout of `node` as the far end of `path` sees it, with squeezed axes. None if a reshape on
/// the way cannot be expressed by strides.
std::optional<Layout> follow(const Tape& tape, const Node& node, const Path& path);

/// Drops axes of size 1 and joins neighbours that every operand steps through evenly, but never
/// across `boundary`. At least one axis is left before it. Returns the new boundary.
std::size_t merge_axes(Shape& shape, std::span<Strides* const> operands, std::size_t boundary);

}  // namespace ferrule::detail
