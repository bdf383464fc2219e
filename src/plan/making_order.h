// The entries of a tape, as the program made them.
#pragma once

#include <vector>

#include "plan/tape.h"

namespace ferrule::detail {

/// Each still comes after its inputs: what a rewrite made counts as made just before its first
/// reader.
std::vector<EntryId> in_order_of_making(const Tape& tape);

}  // namespace ferrule::detail
