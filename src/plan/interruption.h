// Answering Ctrl-C in a long eval or wait.
//
// Note [Interruption]
// An eval asks between its stages, and while it waits. A long stage that overwrites nothing is
// waited for before its outputs count as evaluated, so it can be cancelled and leave the graph
// whole. Other work in flight is only *abandoned*: it runs on, and its arrays stay valid, unless a
// stage of it holds up other work for seconds. See Note [Cancellation].
#pragma once

#include <chrono>

#include "runtime/queue/queue.h"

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

// These throw Interrupted. The caller must hold no lock.
void wait_interruptibly(const Submitted& work);
void wait_interruptibly(Queue& queue, Tick tick);

/// Throws, unless the eval should go on.
void handle_interruption();

/// Calls `attempt` until it is not interrupted.
template <typename Attempt>
void handling_interruptions(const Attempt& attempt) {
  for (;; handle_interruption()) {
    try {
      return attempt();
    } catch (const Interrupted&) {  // What is left of the graph is whole.
    }
  }
}

}  // namespace ferrule::detail
