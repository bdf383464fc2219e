// Building the kernels of a new plan side by side, before any of it runs.
#pragma once

#include "plan/plan.h"

namespace ferrule::detail {

/// Does nothing for a plan that it has seen. Throws what building a kernel throws.
void prepare_kernels(const Tape& tape, const Plan& plan);

}  // namespace ferrule::detail
