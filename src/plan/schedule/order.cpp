#include "plan/schedule/order.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>

namespace ferrule::detail {
namespace {

std::vector<std::vector<int>> readers_of(std::span<const Task> tasks, std::size_t value_count) {
  std::vector<std::vector<int>> readers(value_count);
  for (std::size_t task = 0; task < tasks.size(); ++task) {
    for (const int value : tasks[task].reads) readers[value].push_back(static_cast<int>(task));
  }
  return readers;
}

enum class Foresight : std::uint8_t { Off, On };
constexpr std::size_t most_tasks_foreseen = 24;
constexpr std::size_t fewest_bytes_foreseen = 4096;

/// Goes depth first into the longest chain of each task's inputs, so that shallow inputs are made
/// just before they are used. Any task that frees as much as it takes runs as soon as it can.
/// With foresight, so do a few that only do so together, as the gradients of a layer's weights do.
class GreedyOrder {
 public:
  GreedyOrder(std::span<const Task> tasks, std::span<const TaskValue> values, Foresight foresight)
      : foresight_(foresight),
        tasks_(tasks),
        values_(values),
        readers_(readers_of(tasks, values.size())),
        states_(tasks.size()) {
    for (const std::vector<int>& readers : readers_) readers_left_.push_back(readers.size());
    link_tasks();
  }

  std::vector<int> run() && {
    std::vector<int> stack;
    for (int last = 0; last < static_cast<int>(tasks_.size()); ++last) {
      if (states_[last].after.empty()) stack.push_back(last);
      while (!stack.empty()) {
        State& state = states_[stack.back()];
        if (!state.is_done && state.visited < state.before.size()) {
          stack.push_back(state.before[state.before.size() - ++state.visited]);
          continue;
        }
        if (!state.is_done) run_with_followers(stack.back());
        stack.pop_back();
      }
    }
    return std::move(order_);
  }

  /// Goes by `given` in place of depth.
  std::vector<int> follow(std::span<const int> given) && {
    for (const int task : given) {
      if (!states_[task].is_done) run_with_followers(task);
    }
    return std::move(order_);
  }

 private:
  struct State {
    std::vector<int> before;  ///< The deepest is last.
    std::vector<int> after;
    std::size_t visited = 0;  ///< Of those before it.
    std::size_t waits_for = 0;
    int depth = 0;
    bool is_done = false;
  };

  void link_tasks() {
    int last_effect = -1;
    for (int task = 0; task < static_cast<int>(tasks_.size()); ++task) {
      const auto link = [&](int earlier, int later) {
        states_[earlier].after.push_back(later);
        states_[later].before.push_back(earlier);
      };
      if (tasks_[task].has_effect && last_effect != -1) link(last_effect, task);
      if (tasks_[task].has_effect) last_effect = task;
      State& state = states_[task];
      state.waits_for = state.before.size();
      std::sort(state.before.begin(), state.before.end(), [&](int a, int b) {
        return std::pair(states_[a].depth, b) < std::pair(states_[b].depth, a);
      });
      if (!state.before.empty()) state.depth = states_[state.before.back()].depth + 1;
      for (const int value : tasks_[task].writes) {
        for (const int reader : readers_[value]) link(task, reader);
      }
    }
  }

  [[nodiscard]] bool pays_for_itself(int task) const {
    std::size_t taken = 0;
    std::size_t freed = 0;
    for (const int value : tasks_[task].writes) taken += values_[value].size_bytes;
    for (const int value : tasks_[task].reads) {
      if (readers_left_[value] == 1 && !values_[value].is_kept) freed += values_[value].size_bytes;
    }
    return freed >= taken;
  }

  /// The value's remaining readers, with all that they wait for, in an order in which they can run.
  /// Empty if they are many.
  [[nodiscard]] std::vector<int> tasks_to_free(int value) const {
    std::vector<int> group;
    if (readers_[value].size() > most_tasks_foreseen) return group;
    const auto add = [&](int task) {
      if (!states_[task].is_done && std::find(group.begin(), group.end(), task) == group.end())
        group.push_back(task);
    };
    for (const int reader : readers_[value]) add(reader);
    for (std::size_t next = 0; next < group.size(); ++next) {
      const State& state = states_[group[next]];
      if (group.size() + state.waits_for > most_tasks_foreseen) return {};
      for (const int earlier : state.before) add(earlier);
    }
    std::sort(group.begin(), group.end());
    return group;
  }

  [[nodiscard]] bool pays_together(std::span<const int> group) const {
    std::ptrdiff_t change = 0;
    std::vector<int> reads;
    for (const int task : group) {
      for (const int value : tasks_[task].writes) change += values_[value].size_bytes;
      reads.insert(reads.end(), tasks_[task].reads.begin(), tasks_[task].reads.end());
    }
    std::sort(reads.begin(), reads.end());
    for (auto read = reads.begin(); read != reads.end();) {
      const int value = *read;
      const auto first = std::exchange(read, std::upper_bound(read, reads.end(), value));
      if (static_cast<std::size_t>(read - first) == readers_left_[value] && !values_[value].is_kept)
        change -= values_[value].size_bytes;
    }
    return change <= 0;
  }

  void run_one(int task) {
    states_[task].is_done = true;
    order_.push_back(task);
    for (const int later : states_[task].after) {
      if (--states_[later].waits_for == 0) candidates_.push_back(later);
    }
    for (const int value : tasks_[task].reads) {
      if (--readers_left_[value] == 1)
        candidates_.insert(candidates_.end(), readers_[value].begin(), readers_[value].end());
      if (foresight_ == Foresight::On && readers_left_[value] != 0 && !values_[value].is_kept &&
          values_[value].size_bytes >= fewest_bytes_foreseen)
        lingering_.push_back(value);
    }
  }

  void run_with_followers(int first) {
    run_one(first);
    while (!candidates_.empty() || !lingering_.empty()) {
      if (candidates_.empty()) {
        const std::vector<int> group = tasks_to_free(lingering_.back());
        lingering_.pop_back();
        if (!pays_together(group)) continue;
        for (const int task : group) run_one(task);
        continue;
      }
      const int task = candidates_.back();
      candidates_.pop_back();
      if (!states_[task].is_done && states_[task].waits_for == 0 && pays_for_itself(task))
        run_one(task);
    }
  }

  Foresight foresight_;
  std::span<const Task> tasks_;
  std::span<const TaskValue> values_;
  std::vector<std::vector<int>> readers_;
  std::vector<std::size_t> readers_left_;
  std::vector<State> states_;
  std::vector<int> order_;
  std::vector<int> candidates_;
  std::vector<int> lingering_;  ///< Values that have been read, but not for the last time.
};

}  // namespace

std::ptrdiff_t peak_bytes(std::span<const Task> tasks, std::span<const TaskValue> values,
                          std::span<const int> order) {
  std::vector<int> readers_left(values.size());
  for (const Task& task : tasks) {
    for (const int value : task.reads) ++readers_left[value];
  }
  std::ptrdiff_t alive = 0;
  std::ptrdiff_t peak = 0;
  for (const int task : order) {
    for (const int value : tasks[task].writes) alive += values[value].size_bytes;
    peak = std::max(peak, alive);
    for (const int value : tasks[task].reads) {
      if (--readers_left[value] == 0 && !values[value].is_kept) alive -= values[value].size_bytes;
    }
  }
  return peak;
}

std::vector<int> order_for_lowest_peak(std::span<const Task> tasks,
                                       std::span<const TaskValue> values) {
  std::vector<int> best(tasks.size());
  std::iota(best.begin(), best.end(), 0);
  std::ptrdiff_t lowest = peak_bytes(tasks, values, best);
  for (const Foresight foresight : {Foresight::Off, Foresight::On}) {
    std::vector<int> greedy = GreedyOrder(tasks, values, foresight).run();
    const std::ptrdiff_t peak = peak_bytes(tasks, values, greedy);
    if (peak >= lowest) continue;
    lowest = peak;
    best = std::move(greedy);
  }
  // A peak in one place hides waste in the others, which would show once fitting has removed it.
  std::vector<int> tidied = GreedyOrder(tasks, values, Foresight::On).follow(best);
  return peak_bytes(tasks, values, tidied) <= lowest ? tidied : best;
}

}  // namespace ferrule::detail
