// Sibling fusion: merging groups that go over the same elements, so that those are read once.
//
// Note [Merging groups]
// Two groups that share a large value, or of which one makes what the other reads, become one if no
// third lies on a path between them. So it is with an optimizer's moments, with a layer's weight
// and bias gradients, and with a mean and a variance. If the merged program would take several
// passes over rows that the device does not take whole, its sums must become online ones.
#pragma once

#include "plan/fusion/group.h"

namespace ferrule::detail {

void fuse_siblings(const Tape& tape, const Values& values, FusionGroups& fusion);

}  // namespace ferrule::detail
