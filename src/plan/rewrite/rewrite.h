// The rewrite pass: putting other nodes in the place of those that a rule's pattern matches.
//
// Note [Rewriting]
// A tape is searched for matches once for each key, on a miss of the plan cache. Every eval with
// that key then goes straight to them, and asks each rule for a replacement. A rule may read sizes,
// layouts and scalars, and declines where they do not suit it, so it is its own guard. If any node
// was replaced, the tape is recorded again, and its new key has its own matches and its own plans.
// All this is outside the graph's lock: the tape has claimed the nodes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "plan/rewrite/pattern.h"

namespace ferrule::detail {

/// A replacement may rest on the sizes and scalars of the nodes that it drops or uses, of views of
/// those that it replaces, and of the nodes below through any views and this many Maps or Reduces.
/// See Note [Executables].
inline constexpr int reach_of_rules = 2;

struct Rule {
  enum class When : std::uint8_t {
    Always,
    // These spare the nodes that a transform has yet to read.
    Fusing,
    Spilling,
    Picking,  ///< See `Tape::allow_picking`.
  };

  std::string_view name;
  When when;
  Pattern pattern;
  /// An array with the root's values, shape and dtype, which the rule does not match again for
  /// ever. It must not evaluate anything. Those who read a view rely on its layout, so for a
  /// root that is one it stands for the node under the views, and need be right only where the root
  /// looks.
  std::optional<Array> (*replace)(const Match& match);
};

/// Of several that would replace one node, the first does.
std::span<const Rule> rewrite_rules();

struct RuleMatch {
  const Rule* rule;
  EntryId id;
  Bindings bindings;
};
/// Consumers come before their inputs.
std::vector<RuleMatch> find_matches(const Tape& tape,
                                    std::span<const Rule> rules = rewrite_rules());

/// Whether any node was replaced. The tape has then been recorded again. After many rounds only
/// the rules that are always needed go on, so that two which undo each other cannot hang an eval.
bool apply_matches(Tape& tape, std::span<const RuleMatch> matches, int round = 0);
/// The same question, with nothing replaced.
bool would_replace(const Tape& tape, std::span<const RuleMatch> matches);

}  // namespace ferrule::detail
