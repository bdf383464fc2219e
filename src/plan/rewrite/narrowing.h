// The rules that move a slice or a gather towards the sources, so that what it leaves out is never
// computed.
#pragma once

#include <optional>

#include "plan/rewrite/chunk_axes.h"
#include "plan/rewrite/pattern.h"

namespace ferrule::detail {

/// For a Slice: ten columns of a product, or the last token's logits.
std::optional<Array> compute_only_slice(const Match& match);
/// For a Gather from the Map 't': a few rows of a scaled table, or of an identity matrix.
std::optional<Array> map_only_picks(const Match& match);
/// For a Gather from the Matmul 'p': a diagonal, or the scores of some pairs.
std::optional<Array> multiply_only_picks(const Match& match);

/// A slice of `a` that is computed from slices of its sources, as far as ops allow, although `a`
/// and what lies behind it are held.
Array chunk_by_itself(const Array& a, int axis, Range range);

}  // namespace ferrule::detail
