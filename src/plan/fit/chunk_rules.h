// What a chunk of a node needs, for loops as well as for the kinds that rewrite/chunk_axes.h knows.
//
// A loop is cut between its turns, with its state as the carry, or along one of its row axes. The
// Custom's cut says which, and its Outputs have the axes.
#pragma once

#include "plan/rewrite/chunk_axes.h"

namespace ferrule::detail {

std::optional<ChunkAxes> split_along(const Tape& tape, EntryId id, Cut cut);
std::optional<ChunkAxes> split_through(const Tape& tape, EntryId id, std::size_t input, Cut cut);

std::int64_t length_of(const Tape& tape, EntryId id, const ChunkAxes& split);
/// The least range around `range` that the node can be computed for.
Range computed_range(const Tape& tape, EntryId id, const ChunkAxes& split, Range range);
Range input_range(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                  std::size_t input);

/// The node's results for that range. `carry` is empty for the first chunk of those that have one,
/// and is replaced by the next chunk's.
Arrays compute_chunk(const Tape& tape, EntryId id, const ChunkAxes& split, Range range,
                     std::span<const Array> inputs, Arrays& carry);
/// Of what one chunk hands to the next.
std::size_t carry_bytes(const Tape& tape, EntryId id, const ChunkAxes& split);

/// A view with one more axis, in front of the cut one, for the runs that were merged into that.
Array with_runs_apart(const Array& a, Cut cut);
Array with_runs_merged(const Array& a, Cut cut);
Array part_of(const Array& a, Cut cut, Range range);
/// A copy that no kernel is fused through, and that keeps no larger array alive.
Array stored_apart(const Array& a);

}  // namespace ferrule::detail
