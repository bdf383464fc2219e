// Spreading a launch of a fused program over the pool.
#pragma once

#include "kernels/cpu/elementwise/job.h"

namespace ferrule::detail::cpu {

void run_job(const FusedJob& job);
/// What is left to do once all its parts have run.
void finish_job(const FusedJob& job);

}  // namespace ferrule::detail::cpu
