// Reading arrays on the host.
#pragma once

#include "graph/node.h"

namespace ferrule::detail {

/// Writes the elements that the layout of `node` picks from `storage`, row-major.
void copy_elements(const Node& node, Storage& storage, void* destination);

}  // namespace ferrule::detail
