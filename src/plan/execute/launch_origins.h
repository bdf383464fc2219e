// Telling the report which step each launch is of.
#pragma once

#include "plan/execute/binding.h"

namespace ferrule::detail {

/// For the launches that were recorded since the last call.
void note_origin(const Binding& binding, const Step& step);

}  // namespace ferrule::detail
