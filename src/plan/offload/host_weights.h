// Choosing, as a plan begins, which weights a discrete GPU leaves on the host.
//
// Note [Where the weights lie]
// An absent array stays on the host if all its readers can read it there, unless the GPU has room
// for it. Room is what is free, and what is far colder. Matrices that are read whole have the first
// claim. If the stacks of experts do not all fit in the rest, they all stay on the host, and share
// it as slots for their hot experts. Tables of which rows are gathered come last.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace ferrule::detail {

/// For each entry, whether it is an input that stays on the host.
std::vector<bool> choose_host_weights(const Tape& tape, const Plan& plan);

}  // namespace ferrule::detail
