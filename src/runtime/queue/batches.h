// Folding dispatches of one kernel into one launch.
//
// Note [Batches]
// A kernel's *batched* form takes a single inline argument: `most_jobs` uint32, each the number of
// threadgroups up to the end of a job, and then the arguments of each job in their order, every one
// aligned to 8. Buffers are given as addresses, which only CUDA allows.
#pragma once

#include <cstddef>

#include "runtime/queue/recording.h"

namespace ferrule::detail {

inline constexpr int most_jobs = 16;

/// Follows one recording. Its caller knows which dispatches are independent.
class Batcher {
 public:
  /// How many jobs a batch should have room for, if it is to take the last two launches and about
  /// `wanted` in all. 0 if they cannot share one.
  [[nodiscard]] int capacity_for(const Recording& recording, int wanted) const;
  /// Moves the last launch into the one before it.
  void fold(Recording& recording, const Pipeline& batched, int capacity);

 private:
  void add_job(Recording& recording, const Launch& job, const BoundArg* args);

  // The latest batch.
  std::size_t launch_ = SIZE_MAX;
  std::size_t first_chunk_ = 0;
  const Kernel* single_ = nullptr;
  int capacity_ = 0;
  int jobs_ = 0;
  std::uint32_t groups_ = 0;
  std::size_t used_bytes_ = 0;
};

}  // namespace ferrule::detail
