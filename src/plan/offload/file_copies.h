// Weights that are stacked or cut as they are loaded, and can still come from their files.
#pragma once

#include "plan/tape.h"

namespace ferrule::detail {

/// Makes evaluated each node that only moves long runs of bytes which no device has taken from
/// their files yet, with those runs as its source. It then never has to be written out. If there
/// was any, this returns true, and the tape is out of date.
bool leave_in_files(const Tape& tape);

}  // namespace ferrule::detail
