// How chunking along one axis of a node's result goes on through its inputs.
#pragma once

#include <optional>

#include "graph/nodes.h"
#include "plan/tape.h"

namespace ferrule::detail {

/// An axis that chunks are ranges of.
struct Cut {
  static constexpr int none = -1;

  explicit operator bool() const { return axis != none; }
  bool operator==(const Cut&) const = default;
  [[nodiscard]] std::int64_t length_in(const Shape& shape) const { return shape[axis] / outer; }

  int axis = none;
  /// A reshape has merged so many runs into the axis, and a chunk is the same range of each.
  std::int64_t outer = 1;
};

/// The order in which chunks must run, if each hands a *carry* to the next.
enum class Carry : std::uint8_t { None, Forward, Backward };

/// Any chunk of the result along `cut` is the node's op on a chunk of each input.
struct ChunkAxes {
  /// None if the node takes the axis away, and each chunk adds to its whole result.
  Cut cut;
  /// For each input; none if all of it is read.
  SmallVector<Cut, 3> inputs;
  /// Chunks are best multiples of one over this.
  std::int64_t units = 0;
  /// An input's chunk is shifted or wider, as a convolution's or a stencil's is.
  bool has_halo = false;
  Carry carry = Carry::None;
};

struct Range {
  bool operator==(const Range&) const = default;
  [[nodiscard]] std::int64_t length() const { return end - start; }
  [[nodiscard]] bool is_empty() const { return end <= start; }
  /// Along that axis, with all of the others.
  [[nodiscard]] Window window_in(const Shape& shape, int axis) const;

  std::int64_t start = 0;
  std::int64_t end = 0;
};

/// An array that is evaluated has no inputs. Each chunk is read from its file, or wherever it is.
std::optional<ChunkAxes> chunk_along(const Tape& tape, EntryId id, Cut cut);
/// The same, if any indices of the result need just the like indices of that axis of each input.
std::optional<ChunkAxes> plain_chunk_along(const Tape& tape, EntryId id, int axis);
/// The same, given the cut of one input.
std::optional<ChunkAxes> chunk_through(const Tape& tape, EntryId id, std::size_t input, Cut cut);
/// A Slice along that cut, as a node that takes the axis away: its pieces are put side by side.
std::optional<ChunkAxes> collect_slice(const Tape& tape, EntryId id, Cut cut);
/// Whether that input's chunk may lie far from the result's, as a slice of the second half does.
bool moves_chunks(const Tape& tape, EntryId id, const ChunkAxes& split, std::size_t input);

/// Of the axis that its chunks are ranges of.
std::int64_t chunked_length(const Tape& tape, EntryId id, const ChunkAxes& split);
/// The least range around `range` that it can be computed for.
Range whole_units(const Tape& tape, EntryId id, const ChunkAxes& split, Range range);
/// What such a range needs of an input that is chunked. It may be empty.
Range needed_range(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                   std::size_t input);
/// Of a Slice's result, what lies within that range of its input.
Range range_within(const Node& slice, int axis, Range of_input);
/// The node's op on those chunks of its inputs, with no carry. An empty chunk is null.
Array apply_to_chunk(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                     std::span<const Array> inputs);

/// Where the index of a Gather or a Scatter points, counted from the front, as int64.
Array place_of_index(const Array& index, std::int64_t length);

}  // namespace ferrule::detail
