// Keeping arrays apart from writable views, and from the larger arrays that they are parts of.
//
// Note [Writable views]
// A writable view, as NumPy and DLPack get, is the one way in which a value can change. Its array
// first gets a node and a storage of its own. While the view lives, no other node is given that one
// as an input: an op takes a snapshot when it is called, and a slice takes one of its own extent.
#include "graph/copies.h"

#include <algorithm>

#include "graph/nodes.h"

namespace ferrule {
namespace detail {

bool has_writable_view(const Node& node) { return node.is_exported && node.storage->is_pinned(); }

Array snapshot_of(const Node& exported, const Shape& shape, const Layout& layout) {
  const std::size_t item = size_of(exported.dtype);
  Extent extent = extent_of(shape, layout);
  if (2 * (extent.last - extent.first) >= exported.size) extent = {0, exported.size - 1};
  Array result = new_input(
      exported.storage->snapshot(extent.first * item, (extent.last - extent.first + 1) * item,
                                 label_of(exported)),
      exported.dtype, shape, exported.device);
  result.node()->set_layout({layout.strides, layout.offset - extent.first});
  return result;
}

bool is_small_part(const Node& node) {
  const std::size_t whole = node.is_evaluated() ? node.storage->size_bytes() : node.viewed_bytes;
  return whole > node.size_bytes() + node.size_bytes() / 8;
}

}  // namespace detail

Array snapshot(Array a) {
  const detail::Node& node = *a.node();
  return has_writable_view(node) ? snapshot_of(node, node.shape, node.layout) : std::move(a);
}

Array copy(const Array& a) {
  if (!is_small_part(*a.node())) return snapshot(a);
  return detail::make_map(detail::MapOp::Cast, a.dtype(), a.shape(), {&a, 1}, a.device());
}

}  // namespace ferrule
