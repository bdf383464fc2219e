// Launching a stage that calls NVIDIA's libraries as one CUDA graph.
//
// A library hides its kernels' arguments, so they cannot be patched. But in a loop the allocator
// hands out the same addresses again, and a stage that comes back byte for byte can be captured.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/compile/kernel.h"
#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

/// For one thread at a time, with the context current.
class CapturedStages {
 public:
  /// Nothing else may use `capture_stream`.
  CapturedStages(CUcontext context, CUstream capture_stream);
  ~CapturedStages();

  /// False, with nothing started, unless it has seen exactly these launches often enough.
  bool replay(std::span<const Launch> launches, CUstream stream);

 private:
  struct Captured;
  struct Slot {
    std::size_t hash = 0;
    int sightings = 0;
    std::unique_ptr<Captured> captured;
  };

  void describe(std::span<const Launch> launches);
  [[nodiscard]] std::unique_ptr<Captured> capture(std::span<const Launch> launches) const;

  CUcontext context_;
  CUstream capture_stream_;
  std::string description_;  ///< Of the launches at hand.
  std::vector<Slot> slots_;  ///< By hash.
};

}  // namespace ferrule::detail::cuda
