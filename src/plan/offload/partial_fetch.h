// Fetching only a part of a table that is not resident: the rows or the experts that an op picks,
// or one band after another of a matrix that is too large for the limit.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/rewrite/pattern.h"

namespace ferrule::detail {

/// How many times more of the value `table` there is than the entry `reader` can pick; 1 if it
/// picks nothing from that.
std::uint64_t sparsity(const Tape& tape, EntryId reader, EntryId table);

/// For each op that picks from a table for which there is no room, in the tape's order: what must
/// be evaluated before it is known what it picks. Those are any earlier ops with effects, which
/// keep their order, and last of all its indices.
std::vector<std::vector<Array>> indices_of_pickers(const Tape& tape);

/// Whether any of spilling's rules might apply to the tape as its inputs lie now.
bool may_fetch_in_parts(const Tape& tape);

// Rewrite rules.
/// Has such an op read only the rows or experts that it picks, once its indices are evaluated.
std::optional<Array> read_picks(const Match& match);
/// Has a matmul with an absent matrix that takes much of the limit read that band by band.
std::optional<Array> multiply_in_bands(const Match& match);

}  // namespace ferrule::detail
