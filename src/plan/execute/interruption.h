// Asking, between the stages of a long eval, whether it should stop.
#pragma once

#include <chrono>

namespace ferrule::detail {

/// Unwinds an eval, whose caller then calls `handle_interruption`.
struct Interrupted {};

class InterruptionPoll {
 public:
  /// Throws Interrupted. It asks only now and then.
  void operator()();

 private:
  std::chrono::steady_clock::time_point due_;
};

/// Throws, unless the eval should go on.
void handle_interruption();

}  // namespace ferrule::detail
