#include "plan/fit/rematerialization.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <set>

#include "plan/fit/costs.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// Beyond a share of the host's limit, what a GPU spills may go on to a disk, which is so much
/// slower.
constexpr double disk_over_link = 16;

constexpr StepId never = INT32_MAX;
/// A value that is further than this from what is in memory is not let go.
constexpr std::size_t most_steps_for_a_value = 256;
/// Nor is one that takes more than a few steps and this share of the work, as a cotangent does.
constexpr std::size_t few_steps = 4;
constexpr double most_share_for_a_value = 0.4;
constexpr double weight_of_neighbours = 0.5;
/// Beyond so many times the work, it has begun to thrash.
constexpr double most_slowdown = 12;

/// Sets of steps that are due again and adjoin, with the sum of their costs.
class Neighbourhoods {
 public:
  explicit Neighbourhoods(std::size_t step_count) : set_of_(step_count, none) {}

  void add(StepId step, double cost) {
    set_of_[step] = static_cast<int>(sets_.size());
    sets_.push_back({set_of_[step], cost});
  }
  void remove(StepId step, double cost) {
    sets_[find(step)].cost -= cost;
    set_of_[step] = none;
  }
  void join(StepId a, StepId b) {
    if (!has(a) || !has(b) || find(a) == find(b)) return;
    Set& other = sets_[find(b)];
    sets_[find(a)].cost += other.cost;
    other.parent = find(a);
  }
  [[nodiscard]] bool has(StepId step) const { return set_of_[step] != none; }

  /// Of the sets that these steps are in, each once.
  double cost_of(std::span<const StepId> steps) {
    SmallVector<int, 8> seen;
    double total = 0;
    for (const StepId step : steps) {
      if (!has(step) || std::ranges::count(seen, find(step)) != 0) continue;
      seen.push_back(find(step));
      total += sets_[seen.back()].cost;
    }
    return total;
  }

 private:
  static constexpr int none = -1;

  struct Set {
    int parent;
    double cost;
  };

  int find(StepId step) {
    int at = set_of_[step];
    while (sets_[at].parent != at) at = sets_[at].parent = sets_[sets_[at].parent].parent;
    return at;
  }

  std::vector<int> set_of_;
  std::vector<Set> sets_;
};

class Simulation {
 public:
  explicit Simulation(const Round& round)
      : round_(round),
        plan_(round.plan),
        values_(round.tape.size()),
        due_(plan_.steps.size()),
        seen_at_(plan_.steps.size()),
        neighbourhoods_(plan_.steps.size()) {
    for (StepId id = 0; id < round.step_count(); ++id) {
      due_[id] = id;
      for (const EntryId value : plan_.steps[id].writes) values_[value].producer = id;
      for (const EntryId value : plan_.steps[id].reads) {
        values_[value].readers.push_back(id);
        ++values_[value].waiting_readers;
      }
    }
  }

  /// With nothing let go: what each step needs beyond the values that are counted here.
  std::vector<Bytes> find_uncounted() && {
    std::vector<Bytes> uncounted;
    uncounted.reserve(plan_.steps.size());
    for (; now_ < round_.step_count(); ++now_) {
      uncounted.push_back(round_.needs[now_] - bytes_during(now_));
      run(now_);
    }
    return uncounted;
  }

  Rematerialization stay_under(Bytes limit, std::span<const Bytes> uncounted) && {
    for (; now_ < round_.step_count(); ++now_) {
      for (StepId step = -1; step != now_;) {
        const bool is_rerun = !reruns_.empty() && reruns_.begin()->first == now_;
        step = is_rerun ? reruns_.begin()->second : now_;
        make_room(step, limit, uncounted[now_]);
        if (is_rerun) note_rerun(step);
        run(step);
        offer_values_of(step);
      }
      if (result_.cost > most_slowdown * round_.total_cost && !round_.tape.spills()) {
        result_.shortages.push_back({round_.hungriest(), limit + 1});
        result_.reruns.clear();
        break;
      }
    }
    std::ranges::stable_sort(result_.shortages, std::greater<>(),
                             &Rematerialization::Shortage::need);
    return std::move(result_);
  }

 private:
  enum class Place : std::uint8_t { Nowhere, Memory, Spilled };

  struct Value {
    StepId producer = -1;
    Place place = Place::Nowhere;
    int waiting_readers = 0;
    int offers = 0;  ///< Only the latest counts.
    SmallVector<StepId, 4> readers;
  };

  struct Offer {
    bool operator<(const Offer& other) const { return price > other.price; }

    double price;  ///< No more than it would be now.
    EntryId value;
    int number;
  };

  /// Inputs are not counted, and are always there.
  [[nodiscard]] Bytes bytes_of(EntryId value) const {
    return values_[value].producer >= 0 ? round_.stored_bytes(value) : 0;
  }
  [[nodiscard]] bool is_gone(EntryId value) const {
    return values_[value].producer >= 0 && values_[value].place == Place::Nowhere;
  }
  [[nodiscard]] bool stays(EntryId value) const {
    return plan_.values[value].is_kept && !round_.tape.spills();
  }
  [[nodiscard]] bool can_repeat(EntryId value) const {
    return !plan_.values[value].is_kept &&
           !has_effects(round_.tape, plan_.steps[values_[value].producer].root);
  }
  /// Whether a value that is gone should rather have been kept, as a norm's statistics should.
  [[nodiscard]] bool is_better_kept(EntryId value) const {
    const auto size = static_cast<Bytes>(round_.tape.node(value).size_bytes());
    const auto dwarfs_it = [&](EntryId read) { return round_.stored_bytes(read) >= 32 * size; };
    return !can_repeat(value) ||
           (size <= round_.room / 256 &&
            std::ranges::any_of(plan_.steps[values_[value].producer].reads, dwarfs_it));
  }

  [[nodiscard]] StepId next_use(EntryId value) const {
    StepId next = never;
    for (const StepId reader : values_[value].readers) next = std::min(next, due_[reader]);
    return next;
  }

  [[nodiscard]] Bytes bytes_during(StepId id) const {
    const Step& step = plan_.steps[id];
    Bytes total = bytes_alive_ + round_.scratch[id];
    for (const EntryId value : step.reads) {
      if (values_[value].place == Place::Spilled) total += bytes_of(value);
    }
    SmallVector<EntryId, 2> donors;
    for (const EntryId value : step.writes) {
      const auto suits = [&](const Donation& donation) {
        const EntryId donor = plan_.value_of[donation.input];
        return donation.output == value && values_[donor].waiting_readers == 1 && !stays(donor) &&
               bytes_of(donor) == bytes_of(value) && std::ranges::count(donors, donor) == 0;
      };
      const auto* donation = std::ranges::find_if(step.donations, suits);
      if (donation == step.donations.end()) {
        total += bytes_of(value);
      } else {
        donors.push_back(plan_.value_of[donation->input]);
      }
    }
    return total;
  }

  void put(EntryId value, Place place) {
    const Place before = std::exchange(values_[value].place, place);
    bytes_alive_ += bytes_of(value) * ((place == Place::Memory) - (before == Place::Memory));
    bytes_spilled_ += bytes_of(value) * ((place == Place::Spilled) - (before == Place::Spilled));
  }

  void run(StepId id) {
    due_[id] = never;
    const auto settle = [&](EntryId value) {
      const bool is_needed = values_[value].waiting_readers != 0 || stays(value);
      put(value, is_needed ? Place::Memory : Place::Nowhere);
    };
    for (const EntryId value : plan_.steps[id].reads) {
      --values_[value].waiting_readers;
      settle(value);
    }
    std::ranges::for_each(plan_.steps[id].writes, settle);
  }

  void note_rerun(StepId step) {
    reruns_.erase({now_, step});
    neighbourhoods_.remove(step, round_.costs[step]);
    Rematerialization::Rerun rerun{now_, step, {}};
    for (const EntryId value : plan_.steps[step].writes) {
      if (is_gone(value) && values_[value].waiting_readers != 0) rerun.values.push_back(value);
    }
    result_.reruns.push_back(std::move(rerun));
  }

  /// Of `cost`, for freeing the value until it is next used.
  [[nodiscard]] double price_of(EntryId value, double cost) const {
    return cost / static_cast<double>(bytes_of(value)) /
           std::sqrt(static_cast<double>(next_use(value) - now_));
  }

  void offer(EntryId value, double cost) {
    offers_.push({price_of(value, cost), value, ++values_[value].offers});
  }

  [[nodiscard]] bool may_go(EntryId value) const {
    return values_[value].place == Place::Memory && bytes_of(value) != 0 && !stays(value) &&
           next_use(value) > now_;
  }

  void offer_values_of(StepId id) {
    const auto offer_cheaply = [&](EntryId value) {
      if (may_go(value))
        offer(value, std::min(round_.costs[values_[value].producer], cost_of_spilling(value)));
    };
    std::ranges::for_each(plan_.steps[id].reads, offer_cheaply);
    std::ranges::for_each(plan_.steps[id].writes, offer_cheaply);
  }

  [[nodiscard]] double cost_of_spilling(EntryId value) const {
    if (!round_.tape.spills()) return INFINITY;
    const DeviceId device = round_.tape.node(value).device;
    const bool fills_host = device != cpu && bytes_spilled_ + bytes_of(value) > host_room_;
    return 2 * static_cast<double>(bytes_of(value)) * transfer_cost(device) *
           (fills_host ? disk_over_link : 1);
  }

  /// With a share of its neighbours'.
  double cost_of_repeating(EntryId value) {
    if (!can_repeat(value)) return INFINITY;
    ++search_;
    std::vector<StepId> steps{values_[value].producer};
    SmallVector<StepId, 8> neighbours(values_[value].readers.begin(), values_[value].readers.end());
    double cost = 0;
    Bytes saved = bytes_of(value);
    for (std::size_t next = 0; next < steps.size(); ++next) {
      const StepId step = steps[next];
      if (due_[step] != never) {
        neighbours.push_back(step);
        continue;
      }
      cost += round_.costs[step];
      if (next >= few_steps && cost > most_share_for_a_value * round_.total_cost) return INFINITY;
      for (const EntryId read : plan_.steps[step].reads) {
        if (!is_gone(read)) continue;
        const StepId producer = values_[read].producer;
        if (is_better_kept(read)) {
          saved -= bytes_of(read);
        } else if (std::exchange(seen_at_[producer], search_) != search_) {
          steps.push_back(producer);
        }
      }
      if (steps.size() > most_steps_for_a_value || saved <= 0) return INFINITY;
    }
    return (cost + weight_of_neighbours * neighbourhoods_.cost_of(neighbours)) *
           static_cast<double>(bytes_of(value)) / static_cast<double>(saved);
  }

  void make_room(StepId step, Bytes limit, Bytes uncounted) {
    while (bytes_during(step) + uncounted > limit) {
      if (offers_.empty())
        return result_.shortages.push_back({step, bytes_during(step) + uncounted});
      const Offer best = offers_.top();
      offers_.pop();
      const EntryId value = best.value;
      if (best.number != values_[value].offers || !may_go(value)) continue;
      const double repeating = cost_of_repeating(value);
      const double cost = std::min(repeating, cost_of_spilling(value));
      if (std::isinf(cost)) continue;
      if (!offers_.empty() && price_of(value, cost) > 1.1 * offers_.top().price) {
        offer(value, cost);
      } else if (cost == repeating) {
        let_go(value);
      } else {
        put(value, Place::Spilled);
        result_.cost += cost;
      }
    }
  }

  void let_go(EntryId value) {
    put(value, Place::Nowhere);
    const StepId before = next_use(value);
    std::vector<std::pair<StepId, StepId>> links;
    for (const StepId reader : values_[value].readers)
      links.emplace_back(reader, values_[value].producer);
    for (std::vector<StepId> stack{values_[value].producer}; !stack.empty();) {
      const StepId step = stack.back();
      stack.pop_back();
      if (due_[step] <= before) continue;
      make_due(step, before);
      for (const EntryId read : plan_.steps[step].reads) {
        if (!is_gone(read)) continue;
        const StepId producer = values_[read].producer;
        if (due_[producer] == never && is_better_kept(read)) {
          put(read, Place::Memory);
        } else {
          stack.push_back(producer);
          links.emplace_back(step, producer);
        }
      }
    }
    for (const auto& [reader, producer] : links) neighbourhoods_.join(reader, producer);
  }

  void make_due(StepId step, StepId before) {
    if (due_[step] == never) {
      for (const EntryId read : plan_.steps[step].reads) ++values_[read].waiting_readers;
      neighbourhoods_.add(step, round_.costs[step]);
      result_.cost += round_.costs[step];
    }
    reruns_.erase({std::exchange(due_[step], before), step});
    reruns_.insert({before, step});
  }

  const Round& round_;
  const Plan& plan_;
  StepId now_ = 0;
  Bytes bytes_alive_ = 0;
  Bytes bytes_spilled_ = 0;
  const Bytes host_room_ = static_cast<Bytes>(Device::cpu().state().allocator.limit() / 3);
  std::vector<Value> values_;  ///< For each entry.
  /// For each step: the one that it next runs ahead of, or itself if it has yet to run at all.
  std::vector<StepId> due_;
  std::set<std::pair<StepId, StepId>> reruns_;  ///< When each is due, and which it is.
  std::priority_queue<Offer> offers_;
  std::vector<int> seen_at_;  ///< For each step, the last search that met it.
  int search_ = 0;
  Neighbourhoods neighbourhoods_;
  Rematerialization result_;
};

}  // namespace

Rematerialization plan_rematerialization(const Round& round, Bytes limit) {
  return Simulation(round).stay_under(limit, Simulation(round).find_uncounted());
}

}  // namespace ferrule::detail
