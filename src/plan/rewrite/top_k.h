// The rule that makes a slice of a sort a selection.
#pragma once

#include <optional>

#include "plan/rewrite/pattern.h"

namespace ferrule::detail {

/// For a Slice of views of the ArgSort 'o' of 'x', or of a Gather of 'x' by that.
std::optional<Array> select_for_slice(const Match& match);

/// Whether a Gather takes each row of `x` in an order of its own.
bool reorders_rows(const Node& gather, const Array& x);

}  // namespace ferrule::detail
