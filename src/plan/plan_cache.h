// Remembering plans by the structure of their graphs.
#pragma once

#include <memory>

#include "plan/plan.h"

namespace ferrule::detail {

/// A remembered plan whose key is equal and whose guards hold, or else a new one.
std::shared_ptr<const Plan> find_or_make_plan(const Tape& tape);

}  // namespace ferrule::detail
