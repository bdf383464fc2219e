// Finding a plan that stays under the limit. See Note [Fitting].
#pragma once

#include <memory>

#include "plan/fit/dry_run.h"

namespace ferrule::detail {

struct FittedPlan {
  std::shared_ptr<const Plan> plan;
  bool is_rewritten = false;
};

/// The tape's plan, after rewriting its graph if that would not fit. It may still not fit.
FittedPlan fit(Tape& tape, const Premises& premises = {});

}  // namespace ferrule::detail
