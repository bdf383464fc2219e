// The running sums of neighbouring floats, a vector at a time.
#pragma once

#include <cstdint>

namespace ferrule::detail::cpu {

/// Accumulates in double, from `total`, and gives the last sum. `to` may be `from`. If it streams,
/// the caller must `finish_streaming`.
double running_sums(const float* from, float* to, std::int64_t count, double total, bool streams);

}  // namespace ferrule::detail::cpu
