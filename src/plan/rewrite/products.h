// The rules that turn sums of products into matmuls, and back.
#pragma once

#include <optional>

#include "plan/rewrite/pattern.h"

namespace ferrule::detail {

/// For a Reduce of the product of 'a' and 'b', each of which is repeated along some axis.
std::optional<Array> sum_as_matmul(const Match& match);
/// For a Matmul of so little depth that Maps, which fuse, do it as fast.
std::optional<Array> unroll_matmul(const Match& match);
/// For a Matmul of a large matrix with a few columns, on a GPU. Sums of products fuse with a Map
/// that makes that matrix, and suit short rows better than a GEMV does.
std::optional<Array> matmul_as_sums(const Match& match);
/// For an Add at the end of a chain of shallow matmuls, as a weight's gradient over a loop is.
std::optional<Array> join_matmuls(const Match& match);

}  // namespace ferrule::detail
