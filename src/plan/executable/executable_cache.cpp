#include "plan/executable/executable_cache.h"

#include <algorithm>
#include <array>
#include <list>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "base/environment.h"
#include "runtime/memory/footprint.h"
#include "runtime/profile/capture.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t most_keys = 1024;
/// With its shadow's nodes and its recorded launches.
constexpr std::size_t bytes_per_entry = sizeof(Node) + 400;
constexpr std::size_t most_entries = 120'000;
/// It keeps so much less of its source, which for a rolled loop is far the longer.
constexpr std::size_t source_entries_per_entry = 5;
constexpr std::size_t most_variants = 8;
constexpr int longest_delay = 256;

/// What is known of the tapes whose keys have one hash.
struct Family {
  [[nodiscard]] std::size_t entries() const {
    std::size_t total = 0;
    for (const std::unique_ptr<Executable>& variant : variants)
      total += variant->size() + variant->source_size() / source_entries_per_entry;
    return total;
  }

  /// It first drops those that can never run again.
  bool has_variants() {
    std::erase_if(variants, [](const auto& variant) { return variant->is_obsolete(); });
    return !variants.empty();
  }

  /// Making one costs about as much as an eval's other work, so each try waits longer, and far
  /// longer once there have been as many as are kept.
  bool wants_another() {
    if (misses++ <= delay) return false;
    misses = 1;
    delay = std::min(delay < int{most_variants} ? delay + 1 : 2 * delay, longest_delay);
    return true;
  }

  std::size_t hash;
  PlanKey key = {};                                        ///< Of the variants.
  std::vector<std::unique_ptr<Executable>> variants = {};  ///< The latest to run is last.
  std::optional<Skeleton> skeleton = {};
  int misses = 0;
  int delay = 0;
  bool has_failed_audit = false;
  bool is_idle = false;  ///< Since the last `clear_cache`.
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
    taken.front().is_idle = false;
    recent_.splice(recent_.begin(), taken);
    by_hash_[recent_.front().hash] = recent_.begin();
    while (recent_.size() > most_keys || entries_ > most_entries)
      drop(std::prev(recent_.end()), dropped);
  }

  void clear() {
    Families dropped;
    const std::lock_guard lock(mutex_);
    while (!recent_.empty()) drop(std::prev(recent_.end()), dropped);
  }

  void clear_idle() {
    Families dropped;
    const std::lock_guard lock(mutex_);
    for (auto end = recent_.end(); end != recent_.begin();) {
      const auto family = std::prev(end);
      const bool is_in_use =
          !std::exchange(family->is_idle, true) && cleared_.contains(family->hash);
      if (is_in_use || entries_ * bytes_per_entry <= bytes_kept_by_clearing) {
        end = family;
        continue;
      }
      cleared_.add(family->hash);
      drop(family, dropped);
    }
  }

  /// Without their nodes, which count as graphs.
  std::size_t size_bytes() {
    const std::lock_guard lock(mutex_);
    return entries_ * (bytes_per_entry - sizeof(Node));
  }

 private:
  static Families emplaced(std::size_t hash) {
    Families one;
    one.push_back({hash});
    return one;
  }

  void drop(Families::iterator family, Families& dropped) {
    entries_ -= family->entries();
    note_heap_freed(family->entries() * (bytes_per_entry - sizeof(Node)));
    by_hash_.erase(family->hash);
    dropped.splice(dropped.end(), recent_, family);
  }

  std::mutex mutex_;
  Families recent_;
  /// The end of `recent_` for one that is taken out.
  std::unordered_map<std::size_t, Families::iterator> by_hash_;
  std::size_t entries_ = 0;
  Dropped cleared_;
};

Cache& cache() {
  static auto* const instance = new Cache;  // Threads may outlive static destructors.
  return *instance;
}

std::size_t hash_of(const PlanKey& key) {
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(key[0])});
}

/// Which keys have followed which among a thread's evals, by their hashes.
class Succession {
 public:
  struct Guess {
    std::size_t hash = 0;  ///< 0 for none.
    Fusion fusion = Fusion::On;
    bool spills = false;
  };

  [[nodiscard]] Guess next() const { return successors_[last_ % successors_.size()]; }
  /// It is worth a guess only if it had an executable.
  void note(Guess eval, bool had_executable) {
    successors_[std::exchange(last_, eval.hash) % successors_.size()] =
        had_executable ? eval : Guess{};
  }

 private:
  std::size_t last_ = 0;
  std::array<Guess, 61> successors_ = {};
};
constinit thread_local Succession succession;

[[maybe_unused]] const bool is_counted = set_owner(
    Footprint::Executables, {[] { return cache().size_bytes(); }, [] { cache().clear_idle(); }});

class Loan {
 public:
  explicit Loan(std::size_t hash) : taken_(cache().take(hash)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { cache().put_back(taken_); }

  /// Null if another thread has it.
  Family* family() { return taken_.empty() ? nullptr : &taken_.front(); }

 private:
  Cache::Families taken_;
};

/// Those that are left out need each node as it is evaluated.
bool may_repeat() {
  static const bool is_on = environment_flag("FERRULE_REPLAY", true) && !debug_prints_graphs() &&
                            !environment_flag("FERRULE_TRACE_MEMORY", false);
  return is_on && !is_checking() && !is_reporting();
}

/// Runs the one that differs least, and moves it to the end. `latest` is what the last one's
/// comparison gave.
bool run_variant(Family& family, const SourceGraph& source, std::optional<std::size_t> latest,
                 Commit mode) {
  auto& variants = family.variants;
  auto best = variants.end() - 1;
  std::size_t fewest = latest.value_or(SIZE_MAX);
  for (auto variant = best; variant != variants.begin() && fewest != 0;) {
    const std::size_t changes = (*--variant)->compare(source).value_or(SIZE_MAX);
    if (changes < fewest) std::tie(best, fewest) = std::pair(variant, changes);
  }
  if (fewest == SIZE_MAX) return false;
  std::rotate(best, best + 1, variants.end());
  return variants.back()->run(source, mode);
}

}  // namespace

bool run_expected_executable(std::span<const Array> targets, Fusion fusion, Commit mode) {
  const Succession::Guess guess = succession.next();
  if (guess.hash == 0 || guess.fusion != fusion || guess.spills != memory::is_spilling() ||
      !may_repeat())
    return false;
  SourceGraph source;  // Its claim ends after the family is back, for the thread that waits for it.
  Loan loan(guess.hash);
  Family* const family = loan.family();
  if (family == nullptr || !family->skeleton || !family->has_variants()) return false;
  const std::optional<std::size_t> changes =
      family->variants.back()->match(*family->skeleton, targets, source);
  if (!source.has_claim() || !run_variant(*family, source, changes, mode)) return false;
  succession.note(guess, true);
  return true;
}

bool ExecutableLookup::run(Commit mode) {
  if (!may_repeat() || tape_.has_traced_nodes() ||
      tape_.size() > EntryId{most_entries * (source_entries_per_entry - 1)})
    return false;
  key_ = tape_.key();
  const std::size_t hash = hash_of(key_);
  Loan loan(hash);
  Family* const family = loan.family();
  if (family == nullptr) return false;
  bool has_run = false;
  if (family->key == key_ && family->has_variants()) {
    const SourceGraph source(tape_);
    has_run = run_variant(*family, source, family->variants.back()->compare(source), mode);
  }
  if (!targets_.empty()) succession.note({hash, tape_.fusion(), tape_.spills()}, has_run);
  if (has_run) return true;
  is_audit_ =
      !family->variants.empty() && family->key == key_ && family->variants.back()->awaits_audit();
  if (is_audit_) return false;
  has_missed_before_ = family->delay != 0;
  if (!family->wants_another()) return false;
  origins_.emplace(tape_);
  if (!targets_.empty()) {
    skeleton_.emplace(tape_, targets_);
    origins_->rewrite(tape_);
  }
  scalars_.emplace();
  return false;
}

bool ExecutableLookup::learn_or_run(const FittedPlan& fitted, Commit mode) {
  if ((!fitted.surely_fits && !fitted.measured_bytes) || fitted.plan->steps.empty() ||
      tape_.size() > EntryId{most_entries})
    return false;
  is_audit_ ? audit() : learn(fitted);
  if (!has_missed_before_ || tape_.origin() != "rewriting") return false;
  ExecutableLookup rewritten(tape_, {});
  if (rewritten.run(mode)) return true;
  rewritten.learn(fitted);
  return false;
}

void ExecutableLookup::audit() {
  Loan loan(hash_of(key_));
  Family* const family = loan.family();
  if (family == nullptr || family->variants.empty() || family->variants.back()->passes_audit(tape_))
    return;
  debug_log("a rewrite rests on more than reach_of_rules, so its executables take no changes");
  family->variants.clear();
  family->has_failed_audit = true;
}

void ExecutableLookup::learn(const FittedPlan& fitted) {
  if (!origins_ || !origins_->follow(tape_, scalars_->sequences)) return;
  Loan loan(hash_of(key_));
  Family* const family = loan.family();
  if (family == nullptr) return;
  auto& variants = family->variants;
  if (family->key != key_) variants.clear();
  family->key = std::move(key_);
  family->skeleton = std::move(skeleton_);
  variants.push_back(std::make_unique<Executable>(std::move(*origins_), tape_, fitted));
  if (family->has_failed_audit) variants.back()->fix_all_entries();
  while (variants.size() > most_variants || family->entries() > most_entries)
    variants.erase(variants.begin());
}

void forget_executables() { cache().clear(); }

}  // namespace ferrule::detail
