// Finding that a graph has a known key, with no tape.
//
// Note [Matching]
// Recording a tape, and then making its key and comparing its signature, goes over the nodes four
// times, and each pass over a long graph misses the caches. Where the key can be guessed, one pass
// does it all. It goes from the targets against the order in which the nodes were made, so it needs
// no stack, and it takes a reference only to those that are held or evaluated.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/executable/signature.h"

namespace ferrule::detail {

/// All that a tape's key has, in the order in which a match asks for it.
class Skeleton {
 public:
  /// `tape` was recorded for `targets`, and is as it was then.
  Skeleton(const Tape& tape, std::span<const Array> targets);

  /// Whether a tape for `targets` would have the key, and no traced node. If so, `source` has
  /// claimed the nodes, and `changed` lists those that differ from the `signature` of such a tape.
  bool match(std::span<const Array> targets, const Signature& signature, SourceGraph& source,
             std::vector<EntryId>& changed) const;

 private:
  struct Expected {
    EntryId id;
    std::uint32_t word;
    std::uint32_t edges;
    std::uint32_t input_count;
    Kind kind;
    bool is_held;
    bool only_squeezes;
  };

  bool find_targets(std::span<const Array> targets, SourceGraph& source) const;
  bool find_results(EntryId custom, const Node& node, SourceGraph& source) const;
  [[nodiscard]] bool has_details(EntryId id, const Node& node, Kind kind) const;

  std::vector<Expected> order_;
  std::vector<EntryId> inputs_;  ///< Those of the nodes, in that order.
  std::vector<EntryId> targets_;
  std::size_t owned_count_ = 0;
  /// What both the key and the signature have, so that it needs a look only if the latter differs.
  std::vector<std::uint32_t> details_;
  // For each entry.
  std::vector<std::uint32_t> first_detail_;
  std::vector<Kind> kinds_;
};

}  // namespace ferrule::detail
