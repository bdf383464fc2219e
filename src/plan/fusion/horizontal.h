// Horizontal fusion and side outputs: the steps that can share a launch with the one
// before them.
//
// Note [Linked steps]
// A link is an offer: the steps stay apart, each with its memory, and are run apart if a stage ends
// between them or the device has no kernel for both. So that they can run at once, nothing that a
// run of linked steps reads is overwritten by a later one of them, or reused before the run ends.
// On the CPU a run keeps its launches apart, and the link brings enough of them into one stage for
// each thread to have some.
#pragma once

#include <vector>

#include "plan/fusion/values.h"
#include "plan/plan.h"

namespace ferrule::detail {

/// A step that writes more than this takes longer than its launch does.
inline constexpr std::size_t most_bytes_of_small_step = std::size_t{1} << 20;

/// Sets the links of steps that are in their order, and moves small ones up to others of their
/// like.
void fuse_horizontally(const Tape& tape, const Values& values, std::vector<Step>& steps,
                       std::vector<Guard>& guards);

}  // namespace ferrule::detail
