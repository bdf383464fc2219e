#include "plan/executable/executable_cache.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "base/environment.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_keys = 1024;
/// An executable takes under a kilobyte of the host's for each entry.
constexpr std::size_t most_entries = 120'000;
constexpr std::size_t most_variants = 8;
constexpr int longest_delay = 32;

/// What is known of the tapes whose keys have one hash.
struct Family {
  [[nodiscard]] std::size_t entries() const {
    std::size_t total = 0;
    for (const std::unique_ptr<Executable>& variant : variants) total += variant->size();
    return total;
  }

  /// Making one costs about as much as an eval's other work, so each try waits longer.
  bool wants_another() {
    if (misses++ <= std::min(tries, longest_delay)) return false;
    misses = 1;
    ++tries;
    return true;
  }

  std::size_t hash;
  PlanKey key = {};                                        ///< Of the variants.
  std::vector<std::unique_ptr<Executable>> variants = {};  ///< The latest to run is last.
  int misses = 0;
  int tries = 0;
};

/// An eval takes its family out while it uses it. Another thread with the same key finds none.
class Cache {
 public:
  using Families = std::list<Family>;

  Families take(std::size_t hash) {
    Families taken;
    const std::lock_guard lock(mutex_);
    const auto [found, is_new] = by_hash_.try_emplace(hash, recent_.end());
    if (found->second == recent_.end()) return is_new ? emplaced(hash) : Families();
    taken.splice(taken.end(), recent_, std::exchange(found->second, recent_.end()));
    entries_ -= taken.front().entries();
    return taken;
  }

  void put_back(Families& taken) {
    if (taken.empty()) return;
    Families dropped;  // Freed once the lock is gone.
    const std::lock_guard lock(mutex_);
    entries_ += taken.front().entries();
    recent_.splice(recent_.begin(), taken);
    by_hash_[recent_.front().hash] = recent_.begin();
    while (recent_.size() > most_keys || entries_ > most_entries) drop_oldest(dropped);
  }

  void clear() {
    Families dropped;
    const std::lock_guard lock(mutex_);
    while (!recent_.empty()) drop_oldest(dropped);
  }

 private:
  static Families emplaced(std::size_t hash) {
    Families one;
    one.push_back({hash});
    return one;
  }

  void drop_oldest(Families& dropped) {
    entries_ -= recent_.back().entries();
    by_hash_.erase(recent_.back().hash);
    dropped.splice(dropped.end(), recent_, std::prev(recent_.end()));
  }

  std::mutex mutex_;
  Families recent_;
  /// The end of `recent_` for one that is taken out.
  std::unordered_map<std::size_t, Families::iterator> by_hash_;
  std::size_t entries_ = 0;
};

Cache& cache() {
  static auto* const instance = new Cache;  // Threads may outlive static destructors.
  return *instance;
}

class Loan {
 public:
  explicit Loan(const PlanKey& key)
      : taken_(cache().take(std::hash<std::string_view>{}(
            {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(key[0])}))) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { cache().put_back(taken_); }

  /// Null if another thread has it.
  Family* family() { return taken_.empty() ? nullptr : &taken_.front(); }

 private:
  Cache::Families taken_;
};

/// Those that are left out need each node as it is evaluated, or decide anew at each eval.
bool may_repeat(const Tape& tape) {
  static const bool is_on = environment_flag("FERRULE_REPLAY", true) && !debug_prints_graphs() &&
                            !environment_flag("FERRULE_TRACE_MEMORY", false);
  return is_on && !tape.spills() && !is_checking() && !tape.has_traced_nodes() &&
         tape.size() <= EntryId{most_entries};
}

/// Moves the one that differs least to the end.
bool choose_variant(Family& family, const Tape& tape) {
  auto& variants = family.variants;
  std::erase_if(variants, [](const auto& variant) { return variant->is_obsolete(); });
  auto best = variants.end();
  std::size_t fewest = SIZE_MAX;
  for (auto variant = variants.end(); variant != variants.begin() && fewest != 0;) {
    const std::size_t changes = (*--variant)->compare(tape).value_or(SIZE_MAX);
    if (changes < fewest) std::tie(best, fewest) = std::pair(variant, changes);
  }
  if (best == variants.end()) return false;
  std::rotate(best, best + 1, variants.end());
  return true;
}

}  // namespace

bool ExecutableLookup::run(Commit mode) {
  if (!may_repeat(tape_)) return false;
  key_ = tape_.key();
  Loan loan(key_);
  Family* const family = loan.family();
  if (family == nullptr) return false;
  if (family->key == key_ && choose_variant(*family, tape_) &&
      family->variants.back()->run(tape_, mode))
    return true;
  if (family->wants_another()) origins_.emplace(tape_);
  return false;
}

void ExecutableLookup::learn(const FittedPlan& fitted) {
  if (!fitted.surely_fits && !fitted.measured_bytes) return;
  if (!origins_ || fitted.plan->steps.empty() || tape_.size() > EntryId{most_entries} ||
      !origins_->follow(tape_))
    return;
  Loan loan(key_);
  Family* const family = loan.family();
  if (family == nullptr) return;
  auto& variants = family->variants;
  if (family->key != key_) variants.clear();
  family->key = std::move(key_);
  variants.push_back(std::make_unique<Executable>(std::move(*origins_), tape_, fitted));
  while (variants.size() > most_variants || family->entries() > most_entries)
    variants.erase(variants.begin());
}

void forget_executables() { cache().clear(); }

}  // namespace ferrule::detail
