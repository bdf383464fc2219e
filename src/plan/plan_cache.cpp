#include "plan/plan_cache.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "base/counters.h"
#include "base/sizes.h"
#include "plan/printing.h"
#include "plan/rewrite/expansion.h"
#include "plan/rewrite/rewrite.h"
#include "plan/rolling.h"
#include "runtime/device_state.h"
#include "runtime/memory/footprint.h"
#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_keys = 1024;
/// They take up to a quarter of the host's limit, within these bounds.
constexpr std::size_t smallest_budget = 16 * mebibyte;
constexpr std::size_t largest_budget = 128 * mebibyte;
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

std::size_t bytes_of(const Plan& plan) {
  std::size_t total = plan.guards.size() * sizeof(Guard) + plan.steps.capacity() * sizeof(Step) +
                      plan.values.size() * (sizeof(ValuePlan) + 4 * sizeof(EntryId));
  for (const Step& step : plan.steps) {
    if (step.fused) total += step.fused->operands.size() * sizeof(ProgramOperand);
  }
  return total;
}

std::size_t bytes_of(const PlanKey& key, const Known& known) {
  std::size_t total = bytes_of(key).size() + known.matches->size() * sizeof(RuleMatch);
  for (const std::shared_ptr<const Plan>& plan : known.variants) total += bytes_of(*plan);
  return total;
}

class PlanCache {
 public:
  /// With no matches if the key is new.
  Known find(const PlanKey& key) {
    const std::lock_guard lock(mutex_);
    const auto found = by_key_.find(bytes_of(key));
    if (found == by_key_.end()) return {};
    recent_.splice(recent_.begin(), recent_, found->second);
    found->second->is_idle = false;
    return found->second->known;
  }

  /// `plan` may be null.
  void add(const PlanKey& key, const Known& known, std::shared_ptr<const Plan> plan) {
    const std::size_t budget =
        std::clamp(Device::cpu().state().allocator.limit() / 4, smallest_budget, largest_budget);
    const std::lock_guard lock(mutex_);
    auto found = by_key_.find(bytes_of(key));
    if (found == by_key_.end()) {
      recent_.push_front({key, {known.matches, known.repeats}, dropped_.contains(hash_of(key))});
      found = by_key_.emplace(bytes_of(recent_.front().key), recent_.begin()).first;
    }
    Item& item = *found->second;
    auto& variants = item.known.variants;
    if (plan && variants.size() == most_variants) variants.erase(variants.begin());
    if (plan) variants.push_back(std::move(plan));
    size_bytes_ -= std::exchange(item.size_bytes, bytes_of(key, item.known));
    size_bytes_ += item.size_bytes;

    // The latest stay, however large they are: a loop will want them again.
    while (recent_.size() > keys_always_kept &&
           (recent_.size() > most_keys || size_bytes_ > budget))
      drop(std::prev(recent_.end()));
    if (size_bytes_ > budget) passed_budget_ = budget;
  }

  void drop_large() {
    if (passed_budget_.load(std::memory_order_relaxed) == 0) return;
    const std::lock_guard lock(mutex_);
    drop_down_to(passed_budget_.exchange(0));
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    drop_down_to(bytes_kept_by_clearing);
    for (Item& item : recent_) item.is_idle = true;
  }

  std::size_t size_bytes() {
    const std::lock_guard lock(mutex_);
    return size_bytes_;
  }

 private:
  struct Item {
    PlanKey key;
    Known known;
    bool has_come_back;
    bool is_idle = false;  ///< Since the last `clear`.
    std::size_t size_bytes = 0;
  };
  using Items = std::list<Item>;

  static std::size_t hash_of(const PlanKey& key) {
    return std::hash<std::string_view>{}(bytes_of(key));
  }

  Items::iterator drop(Items::iterator item) {
    size_bytes_ -= item->size_bytes;
    note_heap_freed(item->size_bytes);
    dropped_.add(hash_of(item->key));
    by_key_.erase(bytes_of(item->key));
    return recent_.erase(item);
  }

  void drop_down_to(std::size_t size_bytes) {
    for (auto item = recent_.end(); item != recent_.begin() && size_bytes_ > size_bytes;) {
      --item;
      if (!item->has_come_back || item->is_idle) item = drop(item);
    }
  }

  std::mutex mutex_;
  Items recent_;
  std::unordered_map<std::string_view, Items::iterator> by_key_;
  Dropped dropped_;
  std::size_t size_bytes_ = 0;
  std::atomic<std::size_t> passed_budget_{0};  ///< 0 unless the latest have passed it.
};

PlanCache& cache() {
  static auto* const instance = new PlanCache;  // Threads may outlive static destructors.
  return *instance;
}

[[maybe_unused]] const bool is_counted =
    set_owner(Footprint::Plans, {[] { return cache().size_bytes(); }, [] { cache().clear(); }});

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
      cache().add(key, known, nullptr);
    }
    if (!apply_matches(tape, *known.matches, round)) return {std::move(key), std::move(known)};
  }
}

}  // namespace

void rewrite(Tape& tape) { rewritten(tape); }

void drop_large_plans() { cache().drop_large(); }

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
  cache().add(key, known, plan);
  return plan;
}

}  // namespace ferrule::detail
