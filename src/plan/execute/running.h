// Running a plan, stage by stage.
#pragma once

#include "plan/plan.h"

namespace ferrule::detail {

void run_plan(Tape& tape, const Plan& plan, Commit mode);

}  // namespace ferrule::detail
