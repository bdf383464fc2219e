// Running a fused program over some of its tiles, on the calling thread and in its workspace. See
// Note [Tiles and registers].
#pragma once

#include <cstdint>

#include "kernels/cpu/elementwise/job.h"

namespace ferrule::detail::cpu {

void run_units(const FusedJob& job, std::int64_t begin, std::int64_t end);

// A job with several parts takes these three in turn, each for all units.
/// Runs the only pass over these tiles of each unit, and keeps the results as that part.
void run_part(const FusedJob& job, Range units, Range tiles, std::int64_t part);
/// Combines them, in one of so many slices.
void merge_parts(const FusedJob& job, std::int64_t unit, std::int64_t slice, std::int64_t slices);
void finish_parts(const FusedJob& job, std::int64_t begin, std::int64_t end);

}  // namespace ferrule::detail::cpu
