// What rewriting made of each entry of a tape. See Note [Executables].
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "plan/executable/signature.h"
#include "plan/tape.h"

namespace ferrule::detail {

class Origins {
 public:
  /// It expands the tape. It takes no reference to a node, which would then count as held.
  explicit Origins(Tape& source);

  /// Fills in the rest, once the rules have been applied too. False if an executable could not
  /// stand for the source: a held node was left out, or rewriting made data or hid a user's code.
  bool follow(const Tape& rewritten);

  Signature signature;
  std::vector<std::uint8_t> is_fixed;  ///< For each entry of the source.
  std::vector<EntryId> shadow_of;      ///< The same. It may be `no_entry`.
  std::vector<EntryId> source_of;      ///< The other way.
  std::vector<EntryId> unused_inputs;  ///< Rewriting left them out.
  std::vector<EntryId> inlined_calls;  ///< Those that are held.
  /// The traced graphs that Formulas name by their addresses.
  std::vector<std::weak_ptr<const TracedGraph>> graphs;

 private:
  struct Entry {
    const Node* node;  ///< It may be gone, and another have its address.
    std::uint32_t serial;
    Kind kind;
    bool is_held;
    bool is_scalar;
    bool has_subgraph;
    SmallVector<EntryId, 3> inputs;
  };
  using Entries = std::vector<Entry>;

  static Entries entries_of(const Tape& tape);
  static std::vector<EntryId> counterparts(const Entries& before, const Tape& after);
  [[nodiscard]] std::vector<bool> seen_by_rules(const Tape& rewritten,
                                                const std::vector<EntryId>& counterpart) const;
  bool note_dropped(EntryId id);

  // Until `follow`.
  Entries source_;
  Entries expanded_;
};

}  // namespace ferrule::detail
