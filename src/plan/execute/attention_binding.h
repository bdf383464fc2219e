// The launches of the nodes of attention: itself, its logsumexp and its gradients.
#pragma once

#include "plan/execute/binding.h"

namespace ferrule::detail {

bool has_attention_kernel(const Node& node);
void encode_attention_node(const Binding& binding, EntryId id);
/// Both in one launch. False, with nothing recorded, if they are not of the same attention.
bool encode_with_logsumexp(const Binding& binding, EntryId attention, EntryId logsumexp);

}  // namespace ferrule::detail
