// Fetching only a part of a table that is not resident: the rows or the experts that an op picks,
// or one band after another of a matrix that is too large for the limit.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/tape.h"

namespace ferrule::detail {

/// How many times more of the value `table` there is than the entry `reader` can pick; 1 if it
/// picks nothing from that.
std::uint64_t sparsity(const Tape& tape, EntryId reader, EntryId table);

struct Picker {
  Array reader;
  /// What must be evaluated before it is known what it picks: any earlier ops with effects, which
  /// keep their order, and last of all its indices.
  std::vector<Array> wanted;
};

/// The ops that pick from tables for which there is no room, in the tape's order.
std::vector<Picker> find_pickers(const Tape& tape);
/// Has the last entry of the tape, a picker, read only what it picks.
void narrow_picker(const Tape& tape, const Array& indices);

/// Has each product with an absent matrix that takes much of the limit read that band by band. If
/// there was any, this returns true, and the tape is out of date.
bool split_matrices(const Tape& tape);

}  // namespace ferrule::detail
