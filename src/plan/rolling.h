// Rolling the turns of a loop that was written in the host's language into a Scan. It is defined in
// loops/.
//
// Note [Rolling]
// Such a loop makes the same nodes in every turn, so in the order of their making a tape's computed
// entries repeat, and so do the distances to their inputs. *Repeats* are searched for once for each
// key. An eval then checks that all turns have the same sizes and attributes. What they read from
// outside may differ: scalars, slices and the values of an earlier loop become sequences. A repeat
// is rolled only where its rows are independent enough to gain from that.
#pragma once

#include <memory>
#include <vector>

#include "plan/tape.h"

namespace ferrule::detail {

struct Repeats;

/// Null if it has none.
std::shared_ptr<const Repeats> find_repeats(const Tape& tape);
/// Whether any was rolled. The tape has then been recorded again.
bool roll(Tape& tape, const Repeats& repeats);

}  // namespace ferrule::detail
