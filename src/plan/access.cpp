#include "plan/access.h"

#include <algorithm>
#include <bit>

namespace ferrule::detail {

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

Strides with_zero_strides(const Strides& strides, AxisMask added) {
  Strides result(strides.size() + std::popcount(added), 0);
  const std::int64_t* next = strides.begin();
  for (std::size_t axis = 0; axis < result.size(); ++axis) {
    if (!has_axis(added, axis)) result[axis] = *next++;
  }
  return result;
}

AxisMask broadcast_axes(const Node& input, const Node& result) {
  const std::size_t missing = result.shape.size() - input.shape.size();
  const std::uint64_t repeated = ((std::uint64_t{input.unit_axes} + 1) << missing) - 1;
  return squeeze(static_cast<AxisMask>(repeated), result);
}

std::optional<Layout> follow(const Tape& tape, const Node& node, const Path& path) {
  Layout layout{squeeze(node.layout.strides, node.unit_axes), node.layout.offset};
  for (std::size_t i = path.size(); i-- > 0;) {
    if (path[i].view == no_entry) {
      layout.strides = with_zero_strides(layout.strides, path[i].added);
      continue;
    }
    const Node& view = tape.node(path[i].view);
    const Node& input = tape.node(tape.inputs(path[i].view).front());
    const std::optional<Layout> viewed = apply_view(
        view, input.shape, {with_zero_strides(layout.strides, input.unit_axes), layout.offset});
    if (!viewed) return std::nullopt;
    layout = {squeeze(viewed->strides, view.unit_axes), viewed->offset};
  }
  return layout;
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
