// Running a plan.
//
// Note [Stages]
// A stage is a run of steps on one device, in one command buffer. It gets its inputs onto the
// device, all its memory and all its kernels before anything runs, or fails with nothing run and
// nothing overwritten. Once committed, its outputs are evaluated and let go of their inputs. An
// input is overwritten only by its last reader. So a failed eval leaves a smaller graph that is
// still whole, and trying again plans only the rest.
#pragma once

#include "plan/plan.h"

namespace ferrule::detail {

void run_plan(Tape& tape, const Plan& plan, Commit mode);

}  // namespace ferrule::detail
