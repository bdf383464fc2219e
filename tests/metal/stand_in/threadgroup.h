// The threads of a threadgroup as fibers, so that barriers and shuffles are real.
//
// A SIMD group runs as far as it can before the next one starts, and their order flips from one
// threadgroup to the next. A barrier that is missing therefore gives wrong results every time.
#pragma once

#include <cstddef>
#include <span>

#include "device.h"
#include "libraries.h"

namespace stand_in {

/// `call` has all but the positions of a thread within the group. One thread at a time may call.
void run_threadgroup(const Code& code, const Call& call, bool backwards);

/// All the fibers' stacks.
std::span<std::byte> thread_memory();
/// What the running kernel has declared so far.
std::span<std::byte> threadgroup_memory();

}  // namespace stand_in
