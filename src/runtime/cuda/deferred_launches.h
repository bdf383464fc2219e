// Launches that wait for those of the next command buffers, to start as one graph with them.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "runtime/cuda/fences.h"
#include "runtime/cuda/replay.h"

namespace ferrule::detail::cuda {

/// See `Driver::defer`. Its fences may start the launches from any thread, and must not outlive it.
class DeferredLaunches {
 public:
  DeferredLaunches(CUcontext context, CUstream stream, Replayer& replayer, EventPool& events)
      : context_(context), stream_(stream), replayer_(replayer), events_(events) {}

  /// Null if they do more than enqueue kernels.
  std::shared_ptr<Fence> add(std::span<const Launch> launches);
  /// Starts all that waits. Gives whether it has started `next` along with it.
  bool start(std::span<const Launch> next = {});

 private:
  class Promise;

  CUcontext context_;
  CUstream stream_;
  Replayer& replayer_;
  EventPool& events_;
  std::mutex mutex_;
  std::vector<Launch> launches_;
  std::shared_ptr<Promise> promise_;  ///< Null while nothing waits.
};

}  // namespace ferrule::detail::cuda
