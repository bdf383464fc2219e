// Launching a sequence of kernels that keeps coming back as one CUDA graph.
//
// A graph belongs to a sequence of kernels alone. Addresses, sizes and grids are patched into it
// where they differ from its last launch, which takes a fraction of the time of a launch. So a
// decoder whose context grows keeps its graphs.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/recent_cache.h"
#include "runtime/compile/kernel.h"
#include "runtime/cuda/captured_stages.h"
#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

/// For one thread at a time, with the context current.
class Replayer {
 public:
  Replayer(CUcontext context, CUstream stream, CUstream capture_stream);

  /// Starts the launches in their order.
  void run(std::span<const Launch> launches);

 private:
  struct Sequence;

  /// False, with nothing started, if they have no graph yet or cannot have one.
  bool replay(std::span<const Launch> launches);

  CUcontext context_;
  CUstream stream_;
  bool is_on_;
  /// By a hash of the kernels' addresses.
  RecentCache<std::uint64_t, std::shared_ptr<Sequence>> sequences_;
  CapturedStages captured_;
};

}  // namespace ferrule::detail::cuda
