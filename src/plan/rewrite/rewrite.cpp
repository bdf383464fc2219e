#include "plan/rewrite/rewrite.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"

namespace ferrule::detail {
namespace {

constexpr int most_rounds = 64;

bool is_on(Rule::When when, const Tape& tape) {
  using enum Rule::When;
  return when == Fusing     ? tape.fusion() == Fusion::On
         : when == Spilling ? tape.spills()
         : when == Picking  ? tape.picks()
                            : true;
}

}  // namespace

std::vector<RuleMatch> find_matches(const Tape& tape, std::span<const Rule> rules) {
  std::vector<RuleMatch> matches;
  for (EntryId id = tape.size(); id-- > 0;) {
    for (const Rule& rule : rules) {
      Bindings bindings;
      if (is_on(rule.when, tape) && rule.pattern.matches(tape, id, bindings))
        matches.push_back({&rule, id, std::move(bindings)});
    }
  }
  return matches;
}

bool would_replace(const Tape& tape, std::span<const RuleMatch> matches) {
  return std::ranges::any_of(matches, [&](const RuleMatch& match) {
    return match.rule->replace({tape, match.id, match.bindings}).has_value();
  });
}

bool apply_matches(Tape& tape, std::span<const RuleMatch> matches, int round) {
  bool has_replaced = false;
  for (const auto& [rule, id, bindings] : matches) {
    Node& node = tape.node(id);
    // A replacement may have left the tape as the only owner.
    const bool is_dead = node.references.load(std::memory_order_relaxed) == 1;
    const bool is_spared =
        rule->when != Rule::When::Always && (node.keeps_inputs || round >= most_rounds);
    if (tape.node(tape.base_of(id)).is_replaced || is_dead || is_spared) continue;
    std::optional<Array> replacement = rule->replace({tape, id, bindings});
    if (!replacement) continue;
    if (debug_prints_graphs())
      debug_log(fmt::format("rule \"{}\" replaces %{}, {}", rule->name, id, op_name(node)));
    tape.node(tape.base_of(id)).stand_for(std::move(*replacement));
    has_replaced = true;
  }
  if (has_replaced) tape.rerecord();
  return has_replaced;
}

}  // namespace ferrule::detail
