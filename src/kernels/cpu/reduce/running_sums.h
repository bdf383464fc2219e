// The running sums of floats, a vector at a time.
#pragma once

#include <cstdint>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/dispatch.h"

namespace ferrule::detail::cpu {

/// Accumulates in double, from `total`, and gives the last sum. `to` may be `from`. After
/// non-temporal stores the caller must `fence_non_temporal`.
extern Dispatched<double(const float* from, float* to, std::int64_t count, double total,
                         bool is_non_temporal)>
    running_sums;

/// The same down each column of some rows, which are `stride` apart.
extern Dispatched<void(const float* from, float* to, std::int64_t stride, TileSize size,
                       double* totals, bool inclusive)>
    running_column_sums;

}  // namespace ferrule::detail::cpu
