// What rewriting made of each entry of a tape. See Note [Executables].
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "plan/executable/signature.h"
#include "plan/rolling.h"

namespace ferrule::detail {

class Origins {
 public:
  /// An input that rolling made of scalars. Each run makes it again, of the source's.
  struct Gathered {
    EntryId input;
    std::string bytes;
    /// For each operand that it stands for, and each turn: the source's entry, or `no_entry` where
    /// the value stays as `bytes` has it.
    std::vector<std::vector<EntryId>> scalars = {};
  };

  /// It takes no reference to a node, which would then count as held.
  explicit Origins(const Tape& source);

  /// Expands the source's tape, and applies the rules to it.
  void rewrite(Tape& source);
  /// Fills in the rest, once the tape has its plan. False if an executable could not stand for the
  /// source: a held node was left out, or rewriting made other data or hid a user's code.
  bool follow(const Tape& planned, std::span<const ScalarSequence> sequences);

  Signature signature;
  std::vector<std::uint8_t> is_fixed;  ///< For each entry of the source.
  std::vector<EntryId> shadow_of;      ///< The same. It may be `no_entry`.
  std::vector<EntryId> source_of;      ///< The other way.
  std::vector<EntryId> unused_inputs;  ///< Rewriting left them out.
  std::vector<EntryId> inlined_calls;  ///< Those that are held.
  std::vector<Gathered> gathered;
  bool has_applied_rules = false;
  /// The traced graphs that Formulas name by their addresses.
  std::vector<std::weak_ptr<const TracedGraph>> graphs;

 private:
  struct Entry {
    NodeIdentity identity;
    Kind kind;
    bool is_held;
    bool is_scalar;
    bool has_subgraph;
    SmallVector<EntryId, 3> inputs;
  };
  using Entries = std::vector<Entry>;

  static Entries entries_of(const Tape& tape);
  static std::vector<EntryId> counterparts(const Entries& before, const Tape& after);
  /// Goes on from `latest_` to a later state of the tape. The values of the `gathered` entries of
  /// the former were not looked at.
  void advance(const Tape& tape, const std::vector<bool>& is_gathered);
  std::vector<bool> note_gathered(const Tape& planned, std::span<const ScalarSequence> sequences);
  [[nodiscard]] std::vector<bool> seen_by_rules(const Tape& rewritten,
                                                const std::vector<EntryId>& counterpart) const;
  bool note_dropped(EntryId id);

  // Until `follow`.
  Entries source_;
  Entries latest_;  ///< Of the tape that `shadow_of` leads to.
};

}  // namespace ferrule::detail
