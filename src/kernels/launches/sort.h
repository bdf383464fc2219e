// A sort's launch.
#pragma once

#include <cstdint>

#include "ferrule/dtype.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// For each dense row, the uint32 indices that put it in rising order. Equal values, and so the two
/// zeros, keep their order, and NaN comes last. For all dtypes but complex64.
struct SortLaunch {
  Dtype dtype = Dtype::Float32;
  std::int64_t rows = 0;
  std::int64_t length = 0;
  Location input;
  Location out;
};

}  // namespace ferrule::detail
