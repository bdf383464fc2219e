// Launching a sequence of kernels that keeps coming back as one CUDA graph.
//
// A graph is captured from the ordinary launches. The addresses, sizes and grids of ferrule's own
// kernels are patched into it where they differ from its last launch, which takes a fraction of the
// time of a launch. So a decoder whose context grows keeps its graphs. NVIDIA's libraries hide
// their kernels' arguments, so those of a library call are part of what names a graph. In a loop
// the allocator hands out the same few addresses again.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/recent_cache.h"
#include "runtime/compile/kernel.h"
#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

/// For one thread at a time, with the context current.
class Replayer {
 public:
  /// Nothing else may use `capture_stream`.
  Replayer(CUcontext context, CUstream stream, CUstream capture_stream);

  /// Starts the launches in their order.
  void run(std::span<const Launch> launches);

 private:
  class Graph;
  struct Sightings {
    std::uint64_t hash = 0;
    int count = 0;
  };

  void run_enqueuers(std::span<const Launch> launches);
  void run_directly(std::span<const Launch> launches) const;
  /// False, with nothing started, if they have no graph yet or cannot have one.
  bool replay(std::span<const Launch> launches);

  CUcontext context_;
  CUstream stream_;
  CUstream capture_stream_;
  bool is_on_;
  // By a hash of what names them.
  std::vector<Sightings> sightings_;
  RecentCache<std::uint64_t, std::shared_ptr<Graph>> graphs_;
};

}  // namespace ferrule::detail::cuda
