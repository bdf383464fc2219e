// Recording the nodes of a linear recurrence. See Note [Recurrences].
#pragma once

#include "plan/execute/binding.h"

namespace ferrule::detail {

bool has_recurrence_kernel(const Node& node);
void encode_recurrence(const Binding& binding, EntryId id);
/// False, with nothing recorded, unless the two are the state and the outputs of one recurrence.
bool encode_with_outputs(const Binding& binding, EntryId state, EntryId outputs);

}  // namespace ferrule::detail
