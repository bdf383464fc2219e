// Vertical fusion: deciding which producers and consumers share a kernel, as a *group*.
//
// Note [Growing groups]
// The tape is walked from its end. A Map, a Gather or a reduction joins the earliest group that
// uses it, if that group reaches it in one way only; otherwise it is the root of a new group. If it
// is held, or later groups use it too, the group stores it as a side output. A group runs in its
// root's place, before all other users of its members, so groups form no cycle, and the walk takes
// linear time. A value that is cheap joins every group that uses it instead (Note [Duplication]),
// and so does a Concatenate of arrays that are in memory (Note [Piecewise loads]).
//
// A SliceUpdate, a Scatter, a Scan or any other Concatenate is a root that stores in its own way.
//
// Note [Finding rows]
// A group starts with no rows. If it meets a reduction of the root's size (a mean, a logsumexp),
// all that it has so far turns out to be of level Row. If it meets one through a broadcast along
// the reduced axes (a softmax, a norm), that stays of level Element, and the program gets several
// passes.
#pragma once

#include "plan/fusion/group.h"

namespace ferrule::detail {

FusionGroups fuse_vertically(const Tape& tape, const Values& values);

}  // namespace ferrule::detail
