// Reading parts of an array that is in a file, without the rest.
#pragma once

#include <optional>
#include <vector>

#include "graph/node.h"
#include "graph/nodes.h"

namespace ferrule::detail {

/// Shorter runs are slower to read one by one than all of the array is.
inline constexpr std::size_t shortest_mean_run_bytes = 512;

/// Whether it is a contiguous array that is in no memory, and whose source reads parts.
bool is_in_file(const Node& node);
/// The same, also if the file would be mapped, or the array is on the host and not on its GPU.
bool can_be_read_in_parts(const Node& node);
/// A window of such an array, which is fetched by itself when it is first needed.
Array load_window(const Array& a, const Window& window);

/// Adds the runs that copy elements of a source, which lie as `from` says, to where `to` says. With
/// more than `most_runs` in all, it gives false.
bool add_runs(Shape shape, Dtype dtype, const std::shared_ptr<const Source>& source, Layout from,
              Layout to, std::size_t most_runs, std::vector<Run>& runs);

}  // namespace ferrule::detail
