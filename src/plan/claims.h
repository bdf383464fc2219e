// Which eval has claimed which nodes. See Note [Who may touch a node].
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

namespace ferrule::detail {

struct Claims {
  // These two need the lock.
  [[nodiscard]] bool is_running(std::uint64_t claim) const {
    return std::ranges::any_of(running, [&](std::uint64_t each) { return each == claim; });
  }
  /// For an eval of the calling thread, which has given its nodes that claim.
  void begin(std::uint64_t claim);

  void end(std::uint64_t claim);

  std::mutex mutex;  ///< The graph's lock.
  std::condition_variable ended;
  std::uint64_t last = 0;
  /// A node is claimed while its `claim` is among these, so ending an eval touches no node.
  std::vector<std::uint64_t> running;
};

Claims& claims();

/// Whether another eval on this thread could wait for a claim of its own.
bool is_inside_eval();

}  // namespace ferrule::detail
