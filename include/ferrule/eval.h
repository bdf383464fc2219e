// Computing lazy arrays.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <vector>

#include "ferrule/array.h"
#include "ferrule/memory.h"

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

/// How a long eval learns that it should stop, as for Ctrl-C. Both run on the evaluating thread.
struct Interruption {
  /// Asked between stages and during waits, about ten times a second. It must not evaluate
  /// anything.
  bool (*is_pending)();
  /// Called once the eval has let go of its arrays, which stay valid. The eval throws what this
  /// throws, and otherwise goes on.
  void (*handle)();
};
/// For the whole process. It must live until it is replaced; null is none.
void set_interruption(const Interruption* interruption);

namespace memory {

struct Prediction {
  std::size_t peak = 0;       ///< What `peak_memory` would be after a reset and the eval.
  std::size_t host_peak = 0;  ///< The same for the CPU.
  /// Whether the eval stays under every limit, with a margin for partly used pages.
  bool fits = true;
  std::vector<BufferInfo> largest;  ///< Up to 100 of the buffers that are alive at `peak`.
};

/// What `eval` would take under the present limits, once work in flight has ended. It runs nothing
/// and allocates no buffer, so it can size work that is far larger than the machine.
Prediction predict(std::span<const Array> arrays, DeviceId device = default_device());

template <std::same_as<Array>... Rest>
Prediction predict(const Array& first, const Rest&... rest) {
  const Array arrays[] = {first, rest...};
  return predict(std::span<const Array>(arrays));
}

/// The bytes of the storage that evaluated arrays lie in. What several share counts once.
std::size_t storage_size(std::span<const Array> arrays);

}  // namespace memory

/// With fusion off every op is a kernel of its own and composites run as their decompositions,
/// which is slow and serves as a reference. FERRULE_FUSION=0 starts with it off.
/// Returns the previous setting.
bool set_fusion(bool on);

/// Counts since the process began. In a loop that has warmed up, only those from `plan_hits`
/// on rise.
struct Counters {
  std::uint64_t plans_built = 0;
  std::uint64_t kernels_built = 0;  ///< Compiled, or loaded from the disk cache.
  std::uint64_t update_copies = 0;  ///< Updates of part of an array that had to copy all of it.
  std::uint64_t plan_hits = 0;
  std::uint64_t stages = 0;
  std::uint64_t dispatches = 0;
  std::uint64_t graph_replays = 0;  ///< Runs of dispatches that CUDA launched as one graph.
  std::uint64_t bytes_fetched =
      0;  ///< Brought to a device for work there, from the host or a file.
  std::uint64_t bytes_spilled = 0;  ///< Written out to make room: to the host, or to a file.
  std::uint64_t evals_fitted = 0;   ///< Evals that were chunked or rematerialized to fit the limit.
  std::uint64_t executable_hits = 0;  ///< Evals that ran an earlier one's launches again.
  std::uint64_t steps_bound = 0;   ///< Steps whose launches had to be worked out from their sizes.
  std::uint64_t host_matmuls = 0;  ///< A GPU's matmuls whose weights stayed on the host.
};

Counters counters();

}  // namespace ferrule
