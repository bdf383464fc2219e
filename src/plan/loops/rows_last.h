// Laying a loop's values out with their rows side by side.
//
// A row of a few numbers fills no vector, and its slices and sums take longer than its arithmetic.
// With the row axis last in every value, each op of a CPU runs along the rows.
#pragma once

#include "plan/loops/frame.h"
#include "plan/loops/rows.h"

namespace ferrule::detail {

/// Whether that gains, for shares of so many rows.
bool suits_rows_last(const Loop& loop, const RowAxis& axis, std::int64_t rows);
/// As `encode_planned_turns` for such a share.
void encode_with_rows_last(RoutineEncoder& encoder, const Loop& loop, const Frame& frame,
                           const RowAxis& axis, std::int64_t rows);

}  // namespace ferrule::detail
