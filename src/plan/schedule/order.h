// Choosing the order of steps that needs the least memory. It knows nothing of arrays or devices.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ferrule::detail {

struct Task {
  std::vector<int> reads;  ///< Values, each once.
  std::vector<int> writes;
  bool has_effect = false;  ///< Such tasks keep their order among themselves.
};

struct TaskValue {
  std::size_t size_bytes = 0;
  bool is_kept = false;  ///< Otherwise it is freed after its last reader.
};

/// The most that is alive at once, beyond what was at the start.
std::ptrdiff_t peak_bytes(std::span<const Task> tasks, std::span<const TaskValue> values,
                          std::span<const int> order);

/// `tasks` are in an order in which they can run, and the result keeps to it unless a lower peak is
/// found, but for tasks that free memory, which run as soon as they can.
std::vector<int> order_for_lowest_peak(std::span<const Task> tasks,
                                       std::span<const TaskValue> values);

}  // namespace ferrule::detail
