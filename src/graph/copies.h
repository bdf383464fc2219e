// When an array must be copied, and not shared.
#pragma once

#include "graph/node.h"

namespace ferrule::detail {

/// See Note [Writable views].
bool has_writable_view(const Node& node);
/// The present values of a view of such a node.
Array snapshot_of(const Node& exported, const Shape& shape, const Layout& layout);

/// Whether a copy would let go of a storage that is notably larger.
bool is_small_part(const Node& node);

}  // namespace ferrule::detail
