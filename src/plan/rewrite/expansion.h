// The first step of rewriting: putting ops in the place of the nodes that stand for several.
#pragma once

#include "plan/tape.h"

namespace ferrule::detail {

/// If it meets any, the tape is recorded again. See Note [Formulas] and Note [Compiled calls].
void expand(Tape& tape);

}  // namespace ferrule::detail
