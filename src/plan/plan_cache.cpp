#include "plan/plan_cache.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "base/counters.h"
#include "plan/printing.h"
#include "plan/rewrite/expansion.h"
#include "plan/rewrite/rewrite.h"
#include "plan/rolling.h"
#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_keys = 1024;
/// A plan takes some hundred bytes for each entry of its tape.
constexpr std::size_t most_entries = 250'000;
constexpr std::size_t most_variants = 8;
/// An eval has one for each round of rewriting.
constexpr std::size_t keys_always_kept = 4;

/// They are searched for only on a tape that no rule rewrites.
struct KnownRepeats {
  std::once_flag searched;
  std::shared_ptr<const Repeats> found;
};

/// What is known of a key.
struct Known {
  std::shared_ptr<const std::vector<RuleMatch>> matches;
  std::shared_ptr<KnownRepeats> repeats = {};
  SmallVector<std::shared_ptr<const Plan>, 2> variants = {};
};

std::string_view bytes_of(const PlanKey& key) {
  return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(PlanKey::value_type)};
}

class PlanCache {
 public:
  /// With no matches if the key is new.
  Known find(const PlanKey& key) {
    const std::lock_guard lock(mutex_);
    const auto found = by_key_.find(bytes_of(key));
    if (found == by_key_.end()) return {};
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->known;
  }

  /// `plan` may be null.
  void add(const PlanKey& key, EntryId size, const Known& known, std::shared_ptr<const Plan> plan) {
    const std::lock_guard lock(mutex_);
    auto found = by_key_.find(bytes_of(key));
    if (found == by_key_.end()) {
      recent_.push_front({key, {known.matches, known.repeats}});
      found = by_key_.emplace(bytes_of(recent_.front().key), recent_.begin()).first;
    }
    Item& item = *found->second;
    auto& variants = item.known.variants;
    if (plan && variants.size() == most_variants) variants.erase(variants.begin());
    if (plan) variants.push_back(std::move(plan));
    entries_ -= std::exchange(item.entries, size * std::max<std::size_t>(variants.size(), 1));
    entries_ += item.entries;

    // The latest stay, however large they are: a loop will want them again.
    while (recent_.size() > keys_always_kept &&
           (recent_.size() > most_keys || entries_ > most_entries)) {
      const Item& oldest = recent_.back();
      entries_ -= oldest.entries;
      by_key_.erase(bytes_of(oldest.key));
      recent_.pop_back();
    }
  }

 private:
  struct Item {
    PlanKey key;
    Known known;
    std::size_t entries = 0;
  };

  std::mutex mutex_;
  std::list<Item> recent_;
  std::unordered_map<std::string_view, std::list<Item>::iterator> by_key_;
  std::size_t entries_ = 0;
};

PlanCache& cache() {
  static auto* const instance = new PlanCache;  // Threads may outlive static destructors.
  return *instance;
}

/// Gives the key that the tape ends with. See Note [Rewriting].
std::pair<PlanKey, Known> rewritten(Tape& tape) {
  for (int round = 0;; ++round) {
    expand(tape);
    PlanKey key = tape.key();
    Known known = cache().find(key);
    if (!known.matches) {
      print_tape(tape.origin(), tape);
      known.matches = std::make_shared<const std::vector<RuleMatch>>(find_matches(tape));
      known.repeats = std::make_shared<KnownRepeats>();
      cache().add(key, tape.size(), known, nullptr);
    }
    if (!apply_matches(tape, *known.matches, round)) return {std::move(key), std::move(known)};
  }
}

}  // namespace

void rewrite(Tape& tape) { rewritten(tape); }

std::shared_ptr<const Plan> find_or_make_plan(Tape& tape, Loops loops) {
  const auto [key, known] = rewritten(tape);
  if (loops == Loops::Rolled) {
    KnownRepeats& repeats = *known.repeats;
    std::call_once(repeats.searched, [&] { repeats.found = find_repeats(tape); });
    if (repeats.found && roll(tape, *repeats.found)) return find_or_make_plan(tape);
  }
  const auto holds = [&](const Guard& guard) { return guard.evaluate(tape) == guard.expected; };
  Speculation speculation = Speculation::On;
  for (const std::shared_ptr<const Plan>& plan : known.variants) {
    const auto failed = std::ranges::find_if_not(plan->guards, holds);
    if (failed == plan->guards.end()) {
      plan_hits.add();
      return plan;
    }
    // Scalars that were equal by chance must not make a new plan for each eval.
    if (failed->test == Guard::Test::SameValue) speculation = Speculation::Off;
  }
  const CapturedSpan span("plan", "plan");
  std::shared_ptr<const Plan> plan = make_plan(tape, speculation);
  plans_built.add();
  cache().add(key, tape.size(), known, plan);
  return plan;
}

}  // namespace ferrule::detail
