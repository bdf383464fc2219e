#include "plan/rewrite/rules.h"

#include <algorithm>

#include "graph/nodes.h"

namespace ferrule::detail {
namespace {

using Claims = std::span<const std::uint64_t>;

/// Whether its inputs are its own, and may be read.
bool is_open(const Node& node, Claims running) {
  return !node.is_evaluated() &&
         std::find(running.begin(), running.end(), node.claim) == running.end() &&
         !node.is_replaced;
}

/// Picking from an array before it is widened spares writing all of it out, as with the logits of
/// a loss.
void gather_before_cast(Node& gather, Claims running) {
  const Node& cast = *gather.inputs.front().node();
  if (!cast.is_map(MapOp::Cast) || !is_open(cast, running) || gather.size >= cast.size) return;
  const Node& source = *cast.inputs.front().node();
  if (size_of(source.dtype) >= size_of(cast.dtype) || source.shape != cast.shape ||
      cast.device != gather.device)
    return;
  const Array picked = new_node(Kind::Gather, source.dtype, gather.shape, gather.device);
  picked.node()->attributes = gather.attributes;
  picked.node()->inputs = gather.inputs;
  picked.node()->inputs.front() = cast.inputs.front();
  gather.stand_for(make_map(MapOp::Cast, gather.dtype, gather.shape, {&picked, 1}, gather.device));
}

/// The array that is yet to be computed, of which `view` is a plain view. Otherwise null.
const Array* viewed_by(const Array& view, Claims running) {
  for (const Array* array = &view; is_open(*array->node(), running);) {
    const Node& node = *array->node();
    if (!is_view(node.kind)) return array;
    if (node.kind == Kind::Alias || node.kind == Kind::Output || is_identity(node.kind)) break;
    array = &node.inputs.front();
  }
  return nullptr;
}

/// Parts that already lie side by side in one array need no copy. So it is with the gradients of q,
/// k and v where one projection made all three.
void rejoin(Node& joined, Claims running) {
  const Array* whole = viewed_by(joined.inputs.front(), running);
  if (whole == nullptr || whole->size() != joined.size || whole->device() != joined.device) return;
  const std::int64_t axis = joined.as<ConcatenateAttributes>().axis;
  std::int64_t offset = 0;
  for (const Array& part : joined.inputs) {
    const Array* viewed = viewed_by(part, running);
    const Layout& layout = part.node()->layout;
    if (viewed == nullptr || viewed->node() != whole->node() || layout.offset != offset) return;
    for (std::size_t i = 0; i < joined.shape.size(); ++i) {
      if (part.shape()[i] != 1 && layout.strides[i] != joined.layout.strides[i]) return;
    }
    offset += part.shape()[axis] * joined.layout.strides[axis];
  }
  joined.stand_for(make_reshape(*whole, joined.shape, joined.device));
}

}  // namespace

void take_shortcut(Node& node, Claims running) {
  if (node.is_replaced) return;
  if (node.kind == Kind::Gather) gather_before_cast(node, running);
  if (node.kind == Kind::Concatenate) rejoin(node, running);
}

}  // namespace ferrule::detail
