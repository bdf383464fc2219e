// The fast kernels of composites.
#pragma once

#include "graph/node.h"
#include "plan/execute/binding.h"

namespace ferrule::detail {

bool has_fast_kernel(const Node& composite);
void encode_composite(const Binding& binding, EntryId id);

}  // namespace ferrule::detail
