// The rule that lets scatters share one table.
#pragma once

#include <optional>

#include "plan/rewrite/pattern.h"

namespace ferrule::detail {

/// For an Add at the end of a chain whose terms add updates to zeros, as the gradients of several
/// gathers from one table do. Each then adds its updates to the one before it, in place.
std::optional<Array> chain_scatters(const Match& match);

}  // namespace ferrule::detail
