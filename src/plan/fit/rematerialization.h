// Rematerialization: computing values again instead of keeping them. It is checkpointing, with
// nothing asked of the user.
//
// Note [Rematerialization]
// The steps are gone through with a count of the bytes that are alive. Where that passes the limit,
// the value is let go that is the cheapest to make again, for its size and for how long it would
// wait. Its step is then due again before its next reader, and so are those of its inputs that are
// gone. As in dynamic tensor rematerialization (Kirisame et al., 2021), the cost counts the
// neighbours that were let go, which leaves checkpoints at even distances. With spilling on, a
// value is left to eviction where that is cheaper.
#pragma once

#include <vector>

#include "plan/fit/round.h"

namespace ferrule::detail {

struct Rematerialization {
  /// A step that runs once more, ahead of the step `before`.
  struct Rerun {
    StepId before;
    StepId step;
    SmallVector<EntryId, 2> values;  ///< Those of its results that were gone.
  };
  /// A step that passes the limit although all else was let go.
  struct Shortage {
    StepId step;
    Bytes need;
  };

  std::vector<Rerun> reruns;
  double cost = 0;
  std::vector<Shortage> shortages;  ///< The worst is first.
};

/// Decides what to compute again, to stay under `limit`.
Rematerialization plan_rematerialization(const Round& round, Bytes limit);
/// Gives the late readers clones. Nothing else may have been done in this round.
/// False if there are none, or too many.
bool rematerialize(Round& round, const Rematerialization& decided);

}  // namespace ferrule::detail
