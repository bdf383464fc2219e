// Weights that are stacked or cut as they are loaded, and can still come from their files.
#pragma once

#include "plan/rewrite/pattern.h"

namespace ferrule::detail {

/// A rewrite rule, for a join or a copy that only moves long runs of bytes which no device has
/// taken from their files yet. With those runs as its source, it never has to be written out.
std::optional<Array> leave_in_files(const Match& match);

}  // namespace ferrule::detail
