// Barriers that a kernel lacks, and gets by without on a GPU.
//
// Note [Missing barriers]
// Published kernels often read a result from threadgroup memory after a barrier, and later use the
// same memory for something else with no barrier between. On a GPU all threads have read it long
// before, but on the CPU the first would overwrite it before the second starts. So a barrier is put
// before such a write where the source shows it. For those that a call hides, the SIMD groups also
// keep abreast just after a barrier.
#pragma once

#include "custom/msl/tokens.h"

namespace ferrule::detail {

/// `is_body` says that they are the statements of a function, and no header.
void add_missing_barriers(Tokens& tokens, bool is_body);

}  // namespace ferrule::detail
