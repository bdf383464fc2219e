// Finding the axes along which a loop's body is independent.
//
// Note [Independent rows]
// An axis of one value is tied to an axis of another where an op takes them index by index. A set
// of axes that are so tied is a *row axis* of the loop if no op mixes, picks or moves elements
// along any of them. Then each index along it is a loop of its own, over *its share* of the values
// that have the axis, and over all of the others.
#pragma once

#include <vector>

#include "graph/subgraph.h"

namespace ferrule::detail {

struct RowAxis {
  static constexpr int none = -1;

  std::int64_t size;
  std::vector<int> of_value;  ///< Which axis it is of each value of the body, if any.
};

std::vector<RowAxis> find_row_axes(const TracedGraph& body, std::size_t state_count);
/// The body for a share of that many rows.
TracedGraph with_rows(TracedGraph body, const RowAxis& axis, std::int64_t count);

/// About how many element-wise ops it takes as long as, on a CPU.
double work_of(const TracedGraph& graph);

/// The same graph without calls, and with ordinary ops for its short scans and its small branches.
TracedGraph flattened(TracedGraph graph, DeviceId device);
/// Whether running both branches takes less time than choosing one.
bool is_small_branch(const Subgraph& cond);

}  // namespace ferrule::detail
