#include "plan/ordering.h"

#include <algorithm>
#include <numeric>

namespace ferrule::detail {
namespace {

std::vector<std::vector<int>> readers_of(std::span<const Task> tasks, std::size_t value_count) {
  std::vector<std::vector<int>> readers(value_count);
  for (std::size_t task = 0; task < tasks.size(); ++task) {
    for (const int value : tasks[task].reads) readers[value].push_back(static_cast<int>(task));
  }
  return readers;
}

/// Goes depth first into the longest chain of each task's inputs, so that shallow inputs are made
/// just before they are used. Any task that frees as much as it takes runs as soon as it can.
class GreedyOrder {
 public:
  GreedyOrder(std::span<const Task> tasks, std::span<const TaskValue> values)
      : tasks_(tasks),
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
        if (!state.is_done && !state.before.empty()) {
          stack.push_back(state.before.back());
          state.before.pop_back();
          continue;
        }
        if (!state.is_done) run_with_followers(stack.back());
        stack.pop_back();
      }
    }
    return std::move(order_);
  }

 private:
  struct State {
    std::vector<int> before;  ///< The deepest is last.
    std::vector<int> after;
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

  void run_with_followers(int first) {
    std::vector<int> candidates{first};
    while (!candidates.empty()) {
      const int task = candidates.back();
      candidates.pop_back();
      State& state = states_[task];
      if (state.is_done || state.waits_for != 0 || (task != first && !pays_for_itself(task)))
        continue;
      state.is_done = true;
      order_.push_back(task);
      for (const int later : state.after) {
        if (--states_[later].waits_for == 0) candidates.push_back(later);
      }
      for (const int value : tasks_[task].reads) {
        if (--readers_left_[value] != 1) continue;
        candidates.insert(candidates.end(), readers_[value].begin(), readers_[value].end());
      }
    }
  }

  std::span<const Task> tasks_;
  std::span<const TaskValue> values_;
  std::vector<std::vector<int>> readers_;
  std::vector<std::size_t> readers_left_;
  std::vector<State> states_;
  std::vector<int> order_;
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
  std::vector<int> given(tasks.size());
  std::iota(given.begin(), given.end(), 0);
  std::vector<int> greedy = GreedyOrder(tasks, values).run();
  if (peak_bytes(tasks, values, greedy) < peak_bytes(tasks, values, given)) return greedy;
  return given;
}

}  // namespace ferrule::detail
