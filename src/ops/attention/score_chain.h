// Finding the nodes of `softmax(f(q @ k^T)) @ v`, where it is written out of basic ops.
#pragma once

#include <optional>

#include "ops/attention/graph_reader.h"

namespace ferrule::detail {

/// From the first matmul to the operand of the second. Every node has as many elements.
struct ScoreChain {
  struct Link {
    const Array* array;
    /// Which of its inputs has the scores. A softmax is one link, and has none.
    std::size_t input = 0;
    AxisMask softmax_axes = 0;  ///< Counted from the end: the lowest bit is the last axis.
  };

  const Array* scores = nullptr;
  const Array* product = nullptr;  ///< The second matmul.
  SmallVector<Link, 12> links;
  std::size_t side = 0;  ///< Which input of the second matmul has the weights.
};

/// `end` is the second matmul, or its quotient by the sum of the weights if they were not divided
/// by that before. None if it is neither, or if anything else needs the scores or the weights. The
/// caller has one reference to each of the chain's nodes, as a tape or a traced graph does.
std::optional<ScoreChain> find_score_chain(const GraphReader& reader, const Array& end);

}  // namespace ferrule::detail
