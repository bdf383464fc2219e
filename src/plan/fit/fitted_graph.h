// What the search made of a draft, in a form that can be given to any tape like its source.
#pragma once

#include <vector>

#include "plan/fit/clones.h"

namespace ferrule::detail {

class FittedGraph {
 public:
  /// `tape` is the draft's. With `has_read_scalars`, new nodes may rest on their values.
  FittedGraph(const Tape& tape, const Draft& draft, const Tape& source, bool has_read_scalars);

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  /// Whether it has arrays of its own, such as a rule has made, and so serves no other tape.
  [[nodiscard]] bool has_data() const { return has_data_; }
  /// For a tape that differs from the source only in its leaves: whether it may differ in those.
  [[nodiscard]] bool suits(const Tape& tape) const;
  /// Gives the tape's nodes their new inputs, and records it again.
  void apply_to(Tape& tape) const;

 private:
  struct Entry {
    EntryId origin = no_entry;
    Array model{nullptr};  ///< With no inputs. Only for one that has no origin.
    std::shared_ptr<const Draft::Part> part = {};  ///< In its place.
    SmallVector<EntryId, 3> inputs = {};
    std::int64_t offset = 0;
    bool is_replaced = false;
    bool is_anchor = false;
  };

  [[nodiscard]] Array node_for(const Entry& entry, const Tape& tape, const Arrays& nodes) const;

  std::vector<Entry> entries_;
  /// The leaves that must stay as they are, each with its bits or its offset.
  std::vector<std::pair<EntryId, std::int64_t>> fixed_;
  bool has_data_ = false;
};

}  // namespace ferrule::detail
