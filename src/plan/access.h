// How a fused kernel's domain reaches an array through the views between them.
//
// Note [Squeezed axes]
// Fusion looks only at axes longer than 1. Adding, dropping or moving an axis of size 1 then
// changes nothing, and whether a reduction keeps its axes does not matter. Which axes have size 1
// is part of a plan's key.
//
// Note [Flat layouts]
// A reshape keeps the row-major order of the elements, so to fusion it is no view at all. A layout
// is therefore a list of *runs* that gives the elements in that order, whatever their shape. A
// launch takes the axes that all its operands' runs divide into. There are such axes wherever the
// sizes nest, as a norm's groups do in its channels.
#pragma once

#include <optional>
#include <span>

#include "graph/nodes.h"
#include "plan/tape.h"

namespace ferrule::detail {

struct PathStep {
  enum class Type : std::uint8_t {
    View,       ///< `entry` is the view.
    Broadcast,  ///< To the shape of `entry`. `detail` has the squeezed axes that the input lacks.
    Part,       ///< From its input `detail` to `entry`, a Concatenate or a SliceUpdate.
  };

  bool operator==(const PathStep& other) const {
    return type == other.type && identity == other.identity && detail == other.detail;
  }

  Type type;
  EntryId entry;
  std::uint32_t detail = 0;
  /// What is compared in the place of `entry`: for a broadcast, the first entry of that shape.
  EntryId identity = entry;
};

/// From the domain to the array: the view that was applied last comes first. It has no reshapes.
using Path = SmallVector<PathStep, 2>;

bool has_step(const Path& path, PathStep::Type type);

struct FlatRun {
  std::int64_t size;
  std::int64_t stride;

  bool operator==(const FlatRun&) const = default;
};

/// See Note [Flat layouts].
struct FlatLayout {
  FlatLayout() = default;
  FlatLayout(const Shape& shape, const Layout& layout);
  /// After the runs so far. It joins the last if it steps on from it.
  void append(FlatRun run);
  bool operator==(const FlatLayout&) const = default;

  SmallVector<FlatRun, 4> runs;
  std::int64_t offset = 0;
};

/// Keeps the sizes or strides of the axes that are longer than 1.
Shape squeeze(const Shape& values, AxisMask unit_axes);
/// The same for a set of the axes of `node`.
AxisMask squeeze(AxisMask axes, const Node& node);

/// The squeezed axes of `result` along which `input` is repeated when it is broadcast to it.
AxisMask broadcast_axes(const Node& input, const Node& result);
/// The squeezed axes of its input that a Reduce or an ArgReduce goes along.
AxisMask reduced_axes(const Tape& tape, EntryId reduction);

/// Where its input `part` lies in a Concatenate or a SliceUpdate.
Window window_of_part(const Tape& tape, EntryId whole, std::size_t part);

/// The layout as the far end of `path` sees it. None if its runs do not nest in a view's axes.
/// Beyond a Part it holds only within that part's window.
std::optional<FlatLayout> follow(const Tape& tape, FlatLayout layout,
                                 std::span<const PathStep> path);

/// The fewest axes that all the layouts have strides for, which it appends to `strides`. None if
/// their runs do not nest.
std::optional<Shape> common_axes(std::span<const FlatLayout> layouts, std::span<Strides> strides);

/// Drops axes of size 1 and joins neighbours that every operand steps through evenly, but never
/// across `boundary`. At least one axis is left before it. Returns the new boundary.
std::size_t merge_axes(Shape& shape, std::span<Strides* const> operands, std::size_t boundary);

}  // namespace ferrule::detail
