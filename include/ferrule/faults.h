// Making the runtime fail on purpose, to test what a program does then.
#pragma once

#include <cstdint>

namespace ferrule::faults {

enum class Site : std::uint8_t {
  Allocation,     ///< An allocation or a mapping throws OutOfMemory.
  Compile,        ///< Building a pipeline throws PipelineError.
  CommandBuffer,  ///< A command buffer runs nothing, and its waiters get a BackendError.
};

/// Fails the `nth` event at `site` from now, counted from 1 over all devices and threads, and the
/// `count - 1` events after it.
void inject(Site site, std::uint64_t nth, std::uint64_t count = 1);
/// How many events at `site` were failed since its last `inject`.
std::uint64_t injected(Site site);
/// Cancels the faults that have not happened yet.
void clear();

}  // namespace ferrule::faults
