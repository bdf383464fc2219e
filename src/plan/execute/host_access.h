// Reading arrays on the host.
#pragma once

#include "graph/node.h"

namespace ferrule::detail {

/// Answers Ctrl-C meanwhile. Throws the error of its work, or of an index that it came from.
void wait_for_value(Storage& storage);

/// Writes the elements that the layout of `node` picks from `storage`, row-major.
void copy_elements(const Node& node, Storage& storage, void* destination);

}  // namespace ferrule::detail
