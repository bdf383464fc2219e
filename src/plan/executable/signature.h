// All that a tape's key leaves out: sizes, layouts, offsets and scalars.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/executable/describer.h"
#include "plan/executable/source_graph.h"
#include "plan/signing.h"

namespace ferrule::detail {

/// Those of each entry, to be compared with other tapes that have the same key.
class Signature {
 public:
  explicit Signature(const Tape& tape);

  /// `node` has the op word of that entry, and the entry has that kind.
  [[nodiscard]] bool differs(EntryId id, const Node& node, Kind kind) const {
    const std::int64_t* next = words_.data() + starts_[id];
    std::int64_t difference = 0;
    describe(node, kind, [&](std::int64_t word) { difference |= word ^ *next++; });
    return difference != 0;
  }
  /// Lists the entries that differ. It gives up, with false, at one that `is_fixed`.
  bool compare(const SourceGraph& source, const std::vector<std::uint8_t>& is_fixed,
               std::vector<EntryId>& changed) const;
  void update(const SourceGraph& source, EntryId id);

 private:
  Words words_;
  // For each entry.
  std::vector<std::uint32_t> starts_;
  std::vector<Kind> kinds_;
};

}  // namespace ferrule::detail
