// Computing lazy arrays.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>

#include "ferrule/array.h"

namespace ferrule {

/// Computes the arrays and waits for them. If it throws OutOfMemory, they can be evaluated again.
void eval(std::span<const Array> arrays);
/// Hands the work to the devices and returns. It blocks only while a queue is full.
void async_eval(std::span<const Array> arrays);

template <std::same_as<Array>... Rest>
void eval(const Array& first, const Rest&... rest) {
  const Array arrays[] = {first, rest...};
  eval(std::span<const Array>(arrays));
}

template <std::same_as<Array>... Rest>
void async_eval(const Array& first, const Rest&... rest) {
  const Array arrays[] = {first, rest...};
  async_eval(std::span<const Array>(arrays));
}

/// With fusion off every op is a kernel of its own and composites run as their decompositions,
/// which is slow and serves as a reference. FERRULE_FUSION=0 starts with it off.
/// Returns the previous setting.
bool set_fusion(bool on);

/// Counts since the process began. In a loop that has warmed up, only the last four rise.
struct Counters {
  std::uint64_t plans_built = 0;
  std::uint64_t kernels_built = 0;  ///< Compiled, or loaded from the disk cache.
  std::uint64_t update_copies = 0;  ///< Updates of part of an array that had to copy all of it.
  std::uint64_t plan_hits = 0;
  std::uint64_t stages = 0;
  std::uint64_t dispatches = 0;
  std::uint64_t graph_replays = 0;  ///< Runs of dispatches that CUDA launched as one graph.
};

Counters counters();

}  // namespace ferrule
