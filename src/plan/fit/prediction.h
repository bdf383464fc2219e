// Saying what an eval would take.
#pragma once

#include <optional>
#include <span>

#include "ferrule/array.h"
#include "ferrule/error.h"

namespace ferrule::detail {

/// The refusal of an eval, with what stopped the fitting and a limit that would do. None if the
/// limit is not to blame.
std::optional<OutOfMemory> with_advice(const OutOfMemory& error, std::span<const Array> arrays);

}  // namespace ferrule::detail
