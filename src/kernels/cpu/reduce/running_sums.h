// The running totals of floats, a vector at a time. They accumulate in double.
#pragma once

#include <cstdint>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/dispatch.h"
#include "kernels/launches/reduce.h"

namespace ferrule::detail::cpu {

/// The sums of so many elements, which are float32 or narrower, from `total` on. It gives the last.
/// In reverse it starts at the far end. `to` may be `from`. Only plain sums of float32 may be
/// non-temporal, and the caller must then `fence_non_temporal`.
extern Dispatched<double(const ScanShape& scan, const void* from, void* to, std::int64_t count,
                         double total, bool is_non_temporal)>
    running_sums;

/// Any scan but of logarithms, down each column of some rows, which are `stride` apart. `totals`
/// has room for whole vectors.
extern Dispatched<void(const ScanShape& scan, const void* from, void* to, std::int64_t stride,
                       TileSize size, double* totals)>
    running_column_totals;

}  // namespace ferrule::detail::cpu
