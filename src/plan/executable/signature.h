// All that a tape's key leaves out: sizes, layouts, offsets and scalars.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/tape.h"

namespace ferrule::detail {

using Words = std::vector<std::int64_t>;

/// Appends those of a node that has this kind on its tape. As an Input, a node has only its layout.
void append_signature(const Node& node, Kind kind, Words& words);

/// Those of each entry, to be compared with other tapes that have the same key.
class Signature {
 public:
  explicit Signature(const Tape& tape);

  /// Lists the entries that differ. It gives up, with false, at one that `is_fixed`.
  bool compare(const Tape& tape, const std::vector<std::uint8_t>& is_fixed,
               std::vector<EntryId>& changed) const;
  void update(const Tape& tape, EntryId id);

 private:
  Words words_;
  std::vector<std::uint32_t> starts_;  ///< For each entry.
};

}  // namespace ferrule::detail
