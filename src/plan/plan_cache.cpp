#include "plan/plan_cache.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "base/counters.h"
#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_keys = 1024;
/// A plan takes some hundred bytes for each entry of its tape.
constexpr std::size_t most_entries = 250'000;
constexpr std::size_t most_variants = 8;

using Variants = SmallVector<std::shared_ptr<const Plan>, 2>;

std::string_view bytes_of(const PlanKey& key) {
  return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(PlanKey::value_type)};
}

class PlanCache {
 public:
  Variants find(const PlanKey& key) {
    const std::lock_guard lock(mutex_);
    const auto found = by_key_.find(bytes_of(key));
    if (found == by_key_.end()) return {};
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->variants;
  }

  void add(PlanKey key, std::shared_ptr<const Plan> plan) {
    const std::size_t size = plan->values.size();
    const std::lock_guard lock(mutex_);
    auto found = by_key_.find(bytes_of(key));
    if (found == by_key_.end()) {
      recent_.push_front({std::move(key), {}});
      found = by_key_.emplace(bytes_of(recent_.front().key), recent_.begin()).first;
    }
    Variants& variants = found->second->variants;
    if (variants.size() == most_variants) {
      variants.erase(variants.begin());
    } else {
      entries_ += size;
    }
    variants.push_back(std::move(plan));

    // The latest stays, however large it is: a loop will want it again.
    while (recent_.size() > 1 && (recent_.size() > most_keys || entries_ > most_entries)) {
      const Item& oldest = recent_.back();
      entries_ -= oldest.variants.size() * oldest.variants.front()->values.size();
      by_key_.erase(bytes_of(oldest.key));
      recent_.pop_back();
    }
  }

 private:
  struct Item {
    PlanKey key;
    Variants variants;
  };

  std::mutex mutex_;
  std::list<Item> recent_;
  std::unordered_map<std::string_view, std::list<Item>::iterator> by_key_;
  std::size_t entries_ = 0;
};

}  // namespace

std::shared_ptr<const Plan> find_or_make_plan(const Tape& tape) {
  static auto* const cache = new PlanCache;  // Threads may outlive static destructors.
  PlanKey key = tape.key();
  const auto holds = [&](const Guard& guard) { return guard.evaluate(tape) == guard.expected; };
  for (const std::shared_ptr<const Plan>& plan : cache->find(key)) {
    if (std::all_of(plan->guards.begin(), plan->guards.end(), holds)) {
      plan_hits.add();
      return plan;
    }
  }
  const CapturedSpan span("plan", "plan");
  std::shared_ptr<const Plan> plan = make_plan(tape);
  plans_built.add();
  cache->add(std::move(key), plan);
  return plan;
}

}  // namespace ferrule::detail
