// The Euclidean length, on which `linalg.norm` and `std` are built.
#pragma once

#include "ferrule/array.h"

namespace ferrule::detail {

/// sqrt(sum(|x|^2) / divisor) with the axes kept, on the default device and in the working dtype.
/// No square overflows or underflows, and the gradient of a result of 0 is 0. `x` has the values of
/// an array of dtype `source`, or differences of them.
Array root_sum_of_squares(const Array& x, const Axes& axes, Dtype source, double divisor = 1);

/// Whether sums of squares of its values can leave the range of the working dtype.
constexpr bool needs_scaling(Dtype dtype) { return is_inexact(dtype) && dtype != Dtype::Float16; }

}  // namespace ferrule::detail
