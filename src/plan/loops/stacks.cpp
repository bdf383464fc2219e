#include "plan/loops/stacks.h"

#include "ferrule/ops/shapes.h"
#include "graph/nodes.h"
#include "ops/control/bodies.h"

namespace ferrule::detail {

Array joined_along(const Array& stack, int axis) {
  return flatten(moveaxis(stack, 0, axis), axis, axis + 1);
}

bool have_same_strides(const Node& a, const Node& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  for (std::size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.layout.strides[axis] != b.layout.strides[axis] && a.shape[axis] != 1) return false;
  }
  return true;
}

void Stacks::add(const Array& stack, std::span<const EntryId> entries) {
  for (int i = 0; i < std::ssize(entries); ++i)
    rows_[entries[i]] = {static_cast<int>(stacks_.size()), i};
  // A row that is a slice of a sequence may have come back as that.
  stacks_.push_back(make_contiguous(stack, stack.device()));
}

Array Stacks::row(EntryId id) const { return slice_of(stacks_[rows_[id].stack], rows_[id].index); }

std::pair<const Array*, std::int64_t> Stacks::locate(EntryId id) const {
  const EntryId base = tape_.base_of(id);
  const Node& node = tape_.node(id);
  // A view as another dtype counts its offset in other units, and a Result has no views but
  // Outputs.
  if (node.dtype != tape_.node(base).dtype) return {&tape_[id].array, 0};
  const auto [stack, index] = rows_[base];
  if (stack >= 0) return {&stacks_[stack], index * tape_.node(base).size + node.layout.offset};
  EntryId whole = id;
  while (whole != base && tape_[whole].kind != Kind::Output) whole = tape_.inputs(whole).front();
  return {&tape_[whole].array, node.layout.offset - tape_.node(whole).layout.offset};
}

Arrays Stacks::runs(std::span<const EntryId> entries) const {
  Arrays runs;
  while (!entries.empty()) {
    const Node& model = tape_.node(entries[0]);
    const auto [array, offset] = locate(entries[0]);
    std::int64_t count = 1;
    std::int64_t stride = 0;
    for (; count < std::ssize(entries); ++count) {
      const auto [its_array, its_offset] = locate(entries[count]);
      if (its_array != array || !have_same_strides(tape_.node(entries[count]), model)) break;
      if (count == 1) stride = its_offset - offset;
      if (its_offset != offset + count * stride) break;
    }
    runs.push_back(make_alias(*array, model.dtype, with_first_axis(count, model.shape),
                              with_first_axis(stride, model.layout.strides),
                              offset * static_cast<std::int64_t>(size_of(model.dtype))));
    entries = entries.subspan(count);
  }
  return runs;
}

}  // namespace ferrule::detail
