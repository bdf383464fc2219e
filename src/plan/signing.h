// What a tape's key leaves out of a node. It is defined in executable/signature.cpp.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/tape.h"

namespace ferrule::detail {

using Words = std::vector<std::int64_t>;

/// Appends the sizes, layout, offsets and scalars of a node that has this kind on its tape. As an
/// Input, a node has only its layout.
void append_signature(const Node& node, Kind kind, Words& words);

}  // namespace ferrule::detail
