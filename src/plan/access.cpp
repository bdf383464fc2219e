#include "plan/access.h"

#include <algorithm>

namespace ferrule::detail {
namespace {

/// The runs that make up one axis, of which there are none if it has size 1.
using AxisRuns = SmallVector<FlatRun, 2>;
using NestedLayout = SmallVector<AxisRuns, 6>;

std::optional<NestedLayout> nest(const FlatLayout& layout, const Shape& shape) {
  NestedLayout axes(shape.size());
  const FlatRun* next = layout.runs.end();
  FlatRun left{1, 0};
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    for (std::int64_t needed = shape[axis]; needed > 1;) {
      if (left.size == 1) left = *--next;
      const auto [taken, larger] = std::minmax({needed, left.size});
      if (larger % taken != 0) return std::nullopt;
      axes[axis].insert(axes[axis].begin(), {taken, left.stride});
      left = {left.size / taken, left.stride * taken};
      needed /= taken;
    }
  }
  return axes;
}

/// False unless it takes one index, or whole turns of the inner runs.
bool slice_runs(AxisRuns& runs, SliceAttributes::Range range, std::int64_t count,
                std::int64_t& offset) {
  if (count == 1) {
    for (; !runs.empty(); runs.pop_back()) {
      offset += range.start % runs.back().size * runs.back().stride;
      range.start /= runs.back().size;
    }
    return true;
  }
  std::int64_t inner = 1;
  for (std::size_t i = 1; i < runs.size(); ++i) inner *= runs[i].size;
  if (inner != 1 && (range.step != 1 || range.start % inner != 0 || count % inner != 0))
    return false;
  offset += range.start / inner * runs.front().stride;
  runs.front() = {count / inner, runs.front().stride * range.step};
  return true;
}

std::optional<NestedLayout> through_view(const Tape& tape, FlatLayout& layout, EntryId id) {
  const Node& view = tape.node(id);
  std::optional<NestedLayout> axes = nest(layout, tape.node(tape.inputs(id).front()).shape);
  if (!axes) return std::nullopt;
  if (view.kind == Kind::Transpose) {
    NestedLayout moved;
    for (const int axis : view.as<TransposeAttributes>().order) moved.push_back((*axes)[axis]);
    return moved;
  }
  for (std::size_t axis = 0; axis < axes->size(); ++axis) {
    if (!slice_runs((*axes)[axis], view.as<SliceAttributes>().axes[axis], view.shape[axis],
                    layout.offset))
      return std::nullopt;
  }
  return axes;
}

std::optional<NestedLayout> through_broadcast(const FlatLayout& layout, const Node& result,
                                              AxisMask added) {
  const Shape shape = squeeze(result.shape, result.unit_axes);
  Shape narrow = shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (has_axis(added, axis)) narrow[axis] = 1;
  }
  std::optional<NestedLayout> axes = nest(layout, narrow);
  for (std::size_t axis = 0; axes && axis < shape.size(); ++axis) {
    if (has_axis(added, axis)) (*axes)[axis] = {{shape[axis], 0}};
  }
  return axes;
}

std::optional<NestedLayout> through_part(FlatLayout& layout, const Shape& whole,
                                         const Window& window) {
  std::optional<NestedLayout> axes = nest(layout, window.shape);
  for (std::size_t axis = 0; axes && axis < whole.size(); ++axis) {
    AxisRuns& runs = (*axes)[axis];
    if (window.steps[axis] != 1) return std::nullopt;
    if (window.shape[axis] == whole[axis]) continue;
    if (runs.size() > 1) return std::nullopt;
    runs = {{whole[axis], runs.empty() ? 0 : runs.front().stride}};
    layout.offset -= window.starts[axis] * runs.front().stride;
  }
  return axes;
}

}  // namespace

bool has_step(const Path& path, PathStep::Type type) {
  return std::ranges::find(path, type, &PathStep::type) != path.end();
}

FlatLayout::FlatLayout(const Shape& shape, const Layout& layout) : offset(layout.offset) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    append({shape[axis], layout.strides[axis]});
}

void FlatLayout::append(FlatRun run) {
  if (run.size == 1) return;
  if (runs.empty() || runs.back().stride != run.stride * run.size) return runs.push_back(run);
  runs.back() = {runs.back().size * run.size, run.stride};
}

Shape squeeze(const Shape& values, AxisMask unit_axes) {
  Shape result;
  for (std::size_t axis = 0; axis < values.size(); ++axis) {
    if (!has_axis(unit_axes, axis)) result.push_back(values[axis]);
  }
  return result;
}

AxisMask squeeze(AxisMask axes, const Node& node) {
  AxisMask result = 0;
  int position = 0;
  for (std::size_t axis = 0; axis < node.shape.size(); ++axis) {
    if (!has_axis(node.unit_axes, axis)) result |= AxisMask{has_axis(axes, axis)} << position++;
  }
  return result;
}

AxisMask broadcast_axes(const Node& input, const Node& result) {
  const std::size_t missing = result.shape.size() - input.shape.size();
  const std::uint64_t repeated = ((std::uint64_t{input.unit_axes} + 1) << missing) - 1;
  return squeeze(static_cast<AxisMask>(repeated), result);
}

AxisMask reduced_axes(const Tape& tape, EntryId reduction) {
  const Node& node = tape.node(reduction);
  const AxisMask axes = node.kind == Kind::Reduce
                            ? node.as<ReduceAttributes>().axes
                            : AxisMask{1} << node.as<ArgReduceAttributes>().axis;
  return squeeze(axes, tape.node(tape.inputs(reduction).front()));
}

Window window_of_part(const Tape& tape, EntryId whole, std::size_t part) {
  const Node& node = tape.node(whole);
  const std::span<const EntryId> parts = tape.inputs(whole);
  const Shape& shape = tape.node(parts[part]).shape;
  if (node.kind == Kind::SliceUpdate && part == 1) return window_of(node, shape);
  Window window{Shape(shape.size(), 0), Shape(shape.size(), 1), shape};
  for (const EntryId earlier : parts.first(part)) {
    const int axis = node.as<ConcatenateAttributes>().axis;
    window.starts[axis] += tape.node(earlier).shape[axis];
  }
  return window;
}

std::optional<FlatLayout> follow(const Tape& tape, FlatLayout layout,
                                 std::span<const PathStep> path) {
  for (std::size_t i = path.size(); i-- > 0;) {
    const auto [type, entry, detail, identity] = path[i];
    const Node& node = tape.node(entry);
    const std::optional<NestedLayout> axes =
        type == PathStep::Type::View ? through_view(tape, layout, entry)
        : type == PathStep::Type::Broadcast
            ? through_broadcast(layout, node, detail)
            : through_part(layout, node.shape, window_of_part(tape, entry, detail));
    if (!axes) return std::nullopt;
    layout.runs.clear();
    for (const AxisRuns& runs : *axes) {
      for (const FlatRun run : runs) layout.append(run);
    }
  }
  return layout;
}

std::optional<Shape> common_axes(std::span<const FlatLayout> layouts, std::span<Strides> strides) {
  // What is left of each layout, from its last run on.
  struct Rest {
    FlatRun run;
    const FlatRun* next;
  };
  SmallVector<Rest, 16> rests;
  for (const FlatLayout& layout : layouts) rests.push_back({{1, 0}, layout.runs.end()});
  Shape shape;
  while (rests.front().run.size != 1 || rests.front().next != layouts.front().runs.begin()) {
    std::int64_t size = INT64_MAX;
    for (Rest& rest : rests) {
      if (rest.run.size == 1) rest.run = *--rest.next;
      size = std::min(size, rest.run.size);
    }
    for (std::size_t i = 0; i < rests.size(); ++i) {
      FlatRun& run = rests[i].run;
      if (run.size != size && run.size % size != 0) return std::nullopt;
      strides[i].push_back(run.stride);
      run = {run.size == size ? 1 : run.size / size, run.stride * size};
    }
    shape.push_back(size);
  }
  std::ranges::reverse(shape);
  for (Strides& each : strides) std::ranges::reverse(each);
  return shape;
}

std::size_t merge_axes(Shape& shape, std::span<Strides* const> operands, std::size_t boundary) {
  std::size_t count = 0;
  const auto merge_range = [&](std::size_t first, std::size_t last) {
    const std::size_t start = count;
    for (std::size_t axis = first; axis < last; ++axis) {
      if (shape[axis] == 1) continue;
      const auto continues = [&](const Strides* strides) {
        return (*strides)[count - 1] == (*strides)[axis] * shape[axis];
      };
      if (count > start && std::all_of(operands.begin(), operands.end(), continues)) {
        shape[count - 1] *= shape[axis];
      } else {
        shape[count++] = shape[axis];
      }
      for (Strides* strides : operands) (*strides)[count - 1] = (*strides)[axis];
    }
  };
  merge_range(0, boundary);
  const std::size_t leading = count;
  merge_range(boundary, shape.size());

  shape.resize(count);
  if (leading == 0) shape.insert(shape.begin(), 1);
  for (Strides* strides : operands) {
    strides->resize(count);
    if (leading == 0) strides->insert(strides->begin(), 0);
  }
  return std::max<std::size_t>(leading, 1);
}

}  // namespace ferrule::detail
