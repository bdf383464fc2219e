// Putting one node in the place of attention that is written out of basic ops. Differentiation does
// so before its sweep, and a rewrite rule at each eval. See Note [Literal attention].
#pragma once

#include <optional>

#include "ops/attention/graph_reader.h"

namespace ferrule::detail {

struct FusedAttention {
  Array node;    ///< The Composite.
  Array result;  ///< With the shape and the dtype of what it replaces.
};

/// None unless `end` is the result of such an attention, and one kernel would be quicker. The
/// caller has one reference to each node, as a tape or a traced graph does.
std::optional<FusedAttention> fuse_written_attention(const GraphReader& reader, const Array& end);

/// None unless it is a node of attention whose score arrays can be made smaller.
std::optional<Array> with_smaller_score_arrays(const GraphReader& reader, const Array& attention);

}  // namespace ferrule::detail
