// The fast kernels of composites.
#pragma once

#include "graph/node.h"
#include "plan/execute/binding.h"

namespace ferrule::detail {

bool has_fast_kernel(const Node& composite);
void encode_composite(const Binding& binding, EntryId id);
/// Both in one launch. It gives false, with nothing recorded, unless they are of the same
/// attention.
bool encode_with_logsumexp(const Binding& binding, EntryId attention, EntryId logsumexp);

}  // namespace ferrule::detail
