// What the derivatives need of the matmuls in masked_matmul.cpp.
#pragma once

#include "ferrule/array.h"

namespace ferrule::detail {

/// For each of `count` groups, the sum of a[i].T @ b[i] over the items whose index is that group's.
/// a and b are stacks of matrices with as many rows, and the indices are in range.
Array sums_of_outer_products(const Array& a, const Array& b, const Array& indices,
                             std::int64_t count);

}  // namespace ferrule::detail
