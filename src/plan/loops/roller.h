// Making the Scan of one repeat. See Note [Rolling].
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "plan/loops/repeats.h"
#include "plan/loops/stacks.h"

namespace ferrule::detail {

struct RolledRepeat {
  /// What stands for entries of the last turns.
  std::vector<std::pair<EntryId, Array>> last_values;
  /// Results, with the entries that are their rows.
  std::vector<std::pair<Array, std::vector<EntryId>>> stacks;
  const Node* scan = nullptr;  ///< Those keep it alive. Null if nothing depends on the turns.
  bool reads_stacks = false;   ///< Whether a sequence comes from an earlier loop.
};

/// None if its turns differ. It changes no node of the tape.
std::optional<RolledRepeat> roll_repeat(const Tape& tape, const Repeat& repeat,
                                        const Stacks& stacks);

}  // namespace ferrule::detail
