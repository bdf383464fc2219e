// Running a command buffer's launches on the host.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "runtime/compile/kernel.h"

namespace ferrule::detail {

/// For a function that touches only its arguments, so that several of its launches may run at once.
Pipeline reentrant_pipeline(std::string name, std::function<void(const Launch&)> function);

/// Whether their `Work` may take more than a moment. See Note [Cancellation].
bool takes_long_on_host(std::span<const Launch> launches);

/// The results are as if in order. Reentrant launches that are too small to occupy the pool, as an
/// optimizer's are, get a thread each where they do not depend on one another.
void run_on_host(std::span<const Launch> launches);

}  // namespace ferrule::detail
