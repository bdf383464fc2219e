// What `set_checking` looks for. Each call waits for the device and reads whole arrays.
#pragma once

#include "plan/plan.h"

namespace ferrule::detail {

/// Throws if the step has an index out of range. Returns whether an operand has a NaN already.
bool check_inputs(const Tape& tape, const Plan& plan, const Step& step);
/// Throws if an output has a NaN.
void check_outputs(const Tape& tape, const Step& step);

}  // namespace ferrule::detail
