// Common subexpression elimination.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace ferrule::detail {

/// For each entry: itself, or the earlier one that it repeats.
std::vector<EntryId> find_originals(const Tape& tape, Speculation speculation,
                                    std::vector<Guard>& guards);

}  // namespace ferrule::detail
