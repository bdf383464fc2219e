// Remembering the matches of rewrite rules, and plans, by the structure of their graphs.
#pragma once

#include <memory>

#include "plan/plan.h"

namespace ferrule::detail {

/// Applies the rewrite rules until none replaces a node.
void rewrite(Tape& tape);
enum class Loops : std::uint8_t { AsWritten, Rolled };
/// Does that too, and gives a remembered plan whose key is equal and whose guards hold, or else a
/// new one.
std::shared_ptr<const Plan> find_or_make_plan(Tape& tape, Loops loops = Loops::AsWritten);

/// After an eval: drops what is large for the host's limit, unless it has been dropped before.
void drop_large_plans();

}  // namespace ferrule::detail
