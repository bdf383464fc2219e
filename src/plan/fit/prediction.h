// Saying what an eval would take.
#pragma once

#include <span>
#include <string>

#include "ferrule/array.h"

namespace ferrule::detail {

/// For an eval that has been refused: its hungriest op, and a limit that would do. Empty if the
/// limit is not to blame.
std::string advice_for(std::span<const Array> arrays);

}  // namespace ferrule::detail
