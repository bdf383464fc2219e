// The core of `eval`.
#pragma once

#include <span>

#include "ferrule/array.h"
#include "plan/tape.h"

namespace ferrule::detail {

Fusion current_fusion();

/// Gives every array storage, committing the work that this needs. It does not wait for that work,
/// and moves no input that nothing reads.
void compute(std::span<const Array> arrays, Commit mode);

}  // namespace ferrule::detail
