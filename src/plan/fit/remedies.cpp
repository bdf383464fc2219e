#include "plan/fit/remedies.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "plan/fit/region.h"
#include "plan/fit/rematerialization.h"

namespace ferrule::detail {
namespace {

constexpr std::size_t seeds_tried = 3;
/// A larger region is dear to weigh, and each of its chunks would fetch most of a model.
constexpr std::size_t most_members_with_spilling = 2000;
constexpr Bytes far_over_limit = 4;
constexpr StepId anywhere = INT32_MAX;
constexpr Region::Reach reaches[] = {
    {2.5, true, 3},        {2.5, true, 8},       {5, true, 24},         {1.3, true, anywhere},
    {2.5, true, anywhere}, {10, true, anywhere}, {64, false, anywhere}, {1e4, false, anywhere}};
/// Of steps that no region helps, before the round gives up.
constexpr int most_failures = 3;
/// In times the work: what the rest is taken to cost while nothing is known that would do.
constexpr double cost_of_being_short = 3;
/// As when each of a thousand steps reads a matrix that is computed for it.
constexpr double most_slowdown = 1000;

/// The parts of the needs that are over the limit, as one number that weighs the peaks most.
double excess_of(std::span<const Bytes> needs, Bytes limit) {
  double total = 0;
  for (const Bytes need : needs)
    total += std::pow(static_cast<double>(std::max<Bytes>(need - limit, 0)), 2);
  return std::sqrt(total);
}

/// What a region must be, beside a relief.
enum class Demand : std::uint8_t { Cheaper, Tidy, None };

bool has_large_exit(const Round& round, const Region& region) {
  const auto seed_bytes = static_cast<Bytes>(round.tape.node(region.seed()).size_bytes());
  const Bytes most = std::clamp(seed_bytes / 2, round.room / 8, round.room / 4);
  return std::ranges::any_of(region.members(), [&](const Region::Member& member) {
    return member.pass >= 0 && member.split.cut &&
           !round.plan.values[round.plan.value_of[member.id]].is_kept &&
           static_cast<Bytes>(round.tape.node(member.id).size_bytes()) > most;
  });
}

class RegionSearch {
 public:
  /// `cost` is that of removing all the excess in another way.
  RegionSearch(Round& round, double cost, Demand demand)
      : round_(round), other_cost_(cost), demand_(demand) {}

  /// Chunks the best region around that step, if there is one that is worth it.
  bool relieve(StepId step) {
    step_ = step;
    excess_ = excess_of(round_.needs, round_.limit);
    if (excess_ == 0 || !round_.attempt.may_chunk) return false;
    peak_ = std::ranges::max(round_.needs);
    best_.reset();
    seen_.clear();
    const std::vector<EntryId> seeds = seeds_at(step);
    // Each layer of a model may have the same peak.
    for (const EntryId seed : seeds) {
      if (last_ && last_->shape == round_.tape.node(seed).shape && !best_)
        consider(seed, last_->axis, last_->reach);
    }
    if (!best_) std::ranges::for_each(seeds, [&](EntryId seed) { consider_all(seed); });
    if (!best_) return false;
    other_cost_ *= best_->share_left;
    last_ = best_->recipe;
    run_in_chunks(round_, best_->region, std::move(best_->chunks));
    return true;
  }

 private:
  struct Recipe {
    Shape shape;
    int axis;
    Region::Reach reach;
  };
  struct Candidate {
    Recipe recipe;
    Region region;
    Chunks chunks;
    double share_left;  ///< Of the excess.
    double cost;        ///< With that of the rest.
  };

  /// The largest values that the step touches, and then those that wait.
  [[nodiscard]] std::vector<EntryId> seeds_at(StepId id) const {
    const Tape& tape = round_.tape;
    const Step& step = round_.plan.steps[id];
    std::vector<std::pair<Bytes, EntryId>> alive;
    for (EntryId value = 0; value < tape.size(); ++value) {
      if (!round_.is_alive(value, id)) continue;
      const bool is_touched =
          std::ranges::count(step.reads, value) + std::ranges::count(step.writes, value) != 0;
      alive.emplace_back(round_.stored_bytes(value) * (is_touched ? 2 : 1), value);
    }
    std::ranges::sort(alive, std::greater<>());
    std::vector<EntryId> seeds;
    for (auto [size, value] : alive) {
      if (tape[value].kind == Kind::Result) value = output_of(value);
      const auto is_alike = [&](EntryId seed) {
        return tape.node(seed).shape == tape.node(value).shape &&
               tape[seed].kind == tape[value].kind;
      };
      if (value == no_entry || round_.is_replaced[value] || std::ranges::any_of(seeds, is_alike))
        continue;
      seeds.push_back(value);
      if (seeds.size() == seeds_tried) break;
    }
    return seeds;
  }

  [[nodiscard]] EntryId output_of(EntryId result) const {
    for (const EntryId output : round_.consumers[round_.tape.inputs(result).front()]) {
      if (round_.plan.value_of[output] == result) return output;
    }
    return no_entry;
  }

  void consider_all(EntryId seed) {
    for (int axis = 0; axis < std::ssize(round_.tape.node(seed).shape); ++axis) {
      for (const Region::Reach reach : reaches) consider(seed, axis, reach);
    }
  }

  void consider(EntryId seed, int axis, Region::Reach reach) {
    std::optional<ChunkAxes> split = split_along(round_.tape, seed, {axis});
    if (!split || round_.attempt.effort_left <= 0) return;
    Region region(round_, seed, std::move(*split), reach, step_);
    round_.attempt.effort_left -= std::ssize(region.members()) + round_.tape.size() / 64;
    if (round_.tape.spills() && region.members().size() > most_members_with_spilling) return;
    if (region.passes().empty() || !seen_.insert(region.fingerprint()).second) return;
    for (const Region::Pass& pass : region.passes())
      round_.attempt.effort_left -= std::ssize(pass.members);
    std::optional<Chunks> chunks = choose_chunks(round_, region);
    if (!chunks) return;
    const Bytes least_gain = std::min(round_.needs[step_] - round_.limit, round_.room / 64);
    const double share_left = excess_of(chunks->needs, round_.limit) / excess_;
    const double cost = chunks->cost + share_left * other_cost_;
    if (chunks->needs[step_] > round_.needs[step_] - std::max<Bytes>(least_gain, 1) ||
        std::ranges::max(chunks->needs) > peak_ + round_.room / 64 || share_left >= 1 ||
        !is_acceptable(region, *chunks, share_left) || (best_ && cost >= best_->cost))
      return;
    const Recipe recipe{round_.tape.node(seed).shape, axis, reach};
    best_.emplace(Candidate{recipe, std::move(region), std::move(*chunks), share_left, cost});
  }

  [[nodiscard]] bool is_acceptable(const Region& region, const Chunks& chunks,
                                   double share_left) const {
    if (demand_ == Demand::Cheaper) return chunks.cost < (1 - share_left) * other_cost_;
    if (demand_ == Demand::None) return chunks.cost < most_slowdown * round_.total_cost;
    return (chunks.cost < cost_of_being_short * (1 - share_left) * round_.total_cost &&
            (share_left == 0 || !has_large_exit(round_, region)));
  }

  Round& round_;
  double other_cost_;
  const Demand demand_;
  std::optional<Recipe> last_;
  // Of the step at hand.
  StepId step_ = 0;
  double excess_ = 0;
  Bytes peak_ = 0;
  std::set<std::uint64_t> seen_;
  std::optional<Candidate> best_;
};

/// For the steps that nothing but chunks can help.
bool relieve_shortages(Round& round, std::span<const Rematerialization::Shortage> shortages,
                       Demand demand, double weight) {
  RegionSearch search(round, weight * round.total_cost, demand);
  const std::vector<Bytes> before = round.needs;
  std::set<StepId> seen;
  bool has_chunked = false;
  int failures = 0;
  for (const auto& [step, need] : shortages) {
    if (round.is_replaced[round.plan.steps[step].root] || !seen.insert(step).second ||
        round.needs[step] < before[step])
      continue;
    const bool is_relieved = search.relieve(step);
    has_chunked |= is_relieved;
    if (!is_relieved && ++failures == most_failures) break;
  }
  return has_chunked;
}

}  // namespace

Remedy apply_remedies(Round& round, Tactic tactic) {
  // The planner fuses and orders the clones in its own way.
  Bytes aim = round.limit - round.room / 128 - round.attempt.overshoot;
  Rematerialization decided = plan_rematerialization(round, aim);
  const std::vector<Rematerialization::Shortage> shortages = decided.shortages;
  if (shortages.empty()) {
    RegionSearch search(round, decided.cost, Demand::Cheaper);
    bool has_chunked = false;
    while (search.relieve(round.hungriest())) has_chunked = true;
    if (has_chunked) return Remedy::Partial;
    return rematerialize(round, decided) ? Remedy::Complete : Remedy::None;
  }

  // Far below what it can reach, it only thrashes.
  while (!decided.shortages.empty() && decided.cost > round.total_cost && !round.tape.spills())
    decided = plan_rematerialization(
        round, aim += std::max(aim - round.limit + round.room, round.room) / 4 + 1);
  const Bytes peak = round.needs[round.hungriest()];
  const Bytes reached = decided.shortages.empty() ? aim : decided.shortages.front().need;
  const bool gains = peak - reached > (peak - round.limit) / 8;
  // Beside all that waits, what chunks gain for one step would look too small.
  if (round.tape.spills() && peak > far_over_limit * round.limit && gains &&
      !round.attempt.has_clones && rematerialize(round, decided))
    return Remedy::Partial;
  const bool is_tidy = tactic == Tactic::Tidy && gains && !round.attempt.has_clones;
  const double weight = tactic == Tactic::Tidy ? cost_of_being_short : 10 * cost_of_being_short;
  return relieve_shortages(round, shortages, is_tidy ? Demand::Tidy : Demand::None, weight) ||
                 (gains && rematerialize(round, decided))
             ? Remedy::Partial
             : Remedy::None;
}

}  // namespace ferrule::detail
