// Turning a group into a step: its program, and what it reads, writes and may overwrite.
#pragma once

#include "kernels/launches/fused.h"
#include "plan/fusion/vertical.h"
#include "plan/plan.h"

namespace ferrule::detail {

Step lower_group(const Tape& tape, const Values& values, const Group& group);

/// One kernel serves equal programs in all plans, for as long as any plan has it.
std::shared_ptr<const FusedKernel> shared_kernel(DeviceId device, const Program& program);

}  // namespace ferrule::detail
