// Cooperative cancellation of long work on the CPU.
//
// Note [Cancellation]
// Work that is estimated to be long runs on its queue's own thread, under a Cancellation, so
// whoever waits for it can leave. Once that is requested, the next *cancellation point* throws, and
// the work fails as a whole. There is one before each launch and each task of the pool, so a kernel
// needs its own only in a loop that can keep one task busy for seconds.
#pragma once

#include <atomic>
#include <cstdint>

namespace ferrule::detail {

struct Cancellation {
  std::atomic<bool> is_requested{false};
  /// How many tasks the running launch needs, for each to be brief.
  std::int64_t tasks = 1;
};

/// What the calling thread works under, or null. The pool passes it on to a job's tasks.
Cancellation*& current_cancellation() noexcept;

void cancellation_point();

}  // namespace ferrule::detail
