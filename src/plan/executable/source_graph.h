// The nodes that an executable is run for.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/tape.h"

namespace ferrule::detail {

/// The claimed nodes of an eval, numbered as on its tape. It may have no tape: then only the inputs
/// and the held nodes are sure to outlast the evaluation of any.
class SourceGraph {
 public:
  /// For `Skeleton::match`.
  SourceGraph() = default;
  /// The tape must outlive it.
  explicit SourceGraph(const Tape& tape);
  SourceGraph(const SourceGraph&) = delete;
  SourceGraph& operator=(const SourceGraph&) = delete;
  ~SourceGraph();

  /// Whether a skeleton has matched.
  [[nodiscard]] bool has_claim() const { return claim_ != 0; }
  [[nodiscard]] Node& node(EntryId id) const { return *nodes_[id]; }
  [[nodiscard]] bool is_held(EntryId id) const { return is_held_[id] != 0; }

 private:
  friend class Skeleton;

  std::vector<Node*> nodes_;
  std::vector<std::uint8_t> is_held_;
  // These are in place of a tape.
  std::uint64_t claim_ = 0;
  Arrays owned_;
};

}  // namespace ferrule::detail
