// How chunking along one axis of a node's result goes on through its inputs.
#pragma once

#include <optional>

#include "graph/nodes.h"
#include "plan/tape.h"

namespace ferrule::detail {

/// Any chunk of the result along `axis` is the node's op on a chunk of each input.
struct ChunkAxes {
  static constexpr int none = -1;

  /// None if the node sums or scatters the axis away, and each chunk adds to its whole result.
  int axis = none;
  /// For each input; none if all of it is read.
  Axes input_axes;
  /// Chunks are best multiples of one over this.
  std::int64_t units = 0;
  /// An input's chunk is shifted or wider, as a convolution's or a stencil's is.
  bool has_halo = false;
};

struct Range {
  [[nodiscard]] std::int64_t length() const { return end - start; }
  /// Along that axis, with all of the others.
  [[nodiscard]] Window window_in(const Shape& shape, int axis) const;

  std::int64_t start = 0;
  std::int64_t end = 0;
};

/// An array that is still in its file has no inputs, and is read a chunk at a time.
std::optional<ChunkAxes> chunk_along(const Tape& tape, EntryId id, int axis);
/// The same, given the axis of one input.
std::optional<ChunkAxes> chunk_through(const Tape& tape, EntryId id, std::size_t input, int axis);

/// Of the axis that its chunks are ranges of.
std::int64_t chunked_length(const Tape& tape, EntryId id, const ChunkAxes& split);
/// The least range around `range` that it can be computed for.
Range whole_units(const Tape& tape, EntryId id, const ChunkAxes& split, Range range);
/// What such a range needs of an input that is chunked. It is not empty.
Range needed_range(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                   std::size_t input);
/// The node's op on those chunks of its inputs.
Array apply_to_chunk(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                     std::span<const Array> inputs);

}  // namespace ferrule::detail
