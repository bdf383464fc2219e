// How chunking along one axis of a node's result goes on through its inputs.
#pragma once

#include <optional>

#include "plan/tape.h"

namespace ferrule::detail {

/// Any chunk of the result along `axis` is the node's op on that chunk of each input.
struct ChunkAxes {
  static constexpr int none = -1;

  /// None if the node sums the axis away, and the chunks give parts of its whole result.
  int axis = none;
  /// For each input; none if all of it is read.
  Axes input_axes;
  /// Chunks are multiples of one over this.
  std::int64_t units = 0;
};

std::optional<ChunkAxes> chunk_along(const Tape& tape, EntryId id, int axis);
/// The same, given the axis of one input.
std::optional<ChunkAxes> chunk_through(const Tape& tape, EntryId id, std::size_t input, int axis);

/// The node's op on those chunks of its inputs. `length` is the chunk's along `split.axis`.
Array apply_to_chunk(const Tape& tape, EntryId id, const ChunkAxes& split, std::int64_t length,
                     std::span<const Array> inputs);

}  // namespace ferrule::detail
