// The GPU's memory for the hot experts of a stack that stays on the host. See Note [Hot experts].
#pragma once

#include "kernels/hybrid/hybrid_matmul.h"
#include "plan/tape.h"

namespace ferrule::detail {

/// The slots of the stack that a gathered matmul reads. They can be evicted like any array, and the
/// op then has none.
ExpertSlots expert_slots(const Tape& tape, EntryId op);
/// Gives it that many empty slots in place of those that it has, or none if they find no memory.
void resize_expert_slots(const Tape& tape, EntryId op, std::uint32_t count);

}  // namespace ferrule::detail
