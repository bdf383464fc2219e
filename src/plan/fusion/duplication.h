// Which values are better computed again by each kernel that uses them than stored once.
//
// Note [Duplication]
// The choice is by bytes moved. A value is *duplicated* if computing it reads no more bytes than it
// has, and takes few ops: a widening cast, a value less its mean, a table's rows, or the
// differences of all pairs of points, which are far larger than the points. Sizes are not in a
// plan's key, so an operand that is broadcast counts as nothing and any other as the value's own
// size.
#pragma once

#include <vector>

#include "plan/fusion/values.h"

namespace ferrule::detail {

/// For each entry, how many times it may be computed.
std::vector<int> count_allowed_copies(const Tape& tape, const Values& values);

}  // namespace ferrule::detail
