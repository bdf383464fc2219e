// Turning a group into a step: its program, its operands, and what it may overwrite.
#pragma once

#include "plan/fusion/group.h"

namespace ferrule::detail {

/// It adds what the step assumes to `guards`.
Step lower_group(const Tape& tape, const Values& values, const Group& group,
                 std::vector<Guard>& guards);

Program program_of(const Tape& tape, const Values& values, const Group& group);
/// Whether its step could be launched at the tape's sizes.
bool can_lay_out(const Tape& tape, const Values& values, const Group& group);

/// Equal programs share one kernel for as long as any plan has it.
std::shared_ptr<const FusedKernel> shared_kernel(DeviceId device, const Program& program);

}  // namespace ferrule::detail
