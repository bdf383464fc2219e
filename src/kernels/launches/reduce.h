// The launch of a scan.
#pragma once

#include <cstdint>

#include "base/map_ops.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail {

/// A scan along the middle axis of a dense (outer, length, inner).
struct ScanShape {
  ScanOp op = ScanOp::Sum;
  Dtype dtype = Dtype::Float32;
  bool reverse = false;
  bool inclusive = true;
  std::int64_t outer = 1;
  std::int64_t length = 0;
  std::int64_t inner = 1;
};

struct ScanLaunch {
  ScanShape shape;
  Location input;
  Location out;  ///< It may be the input.
};

/// A fused program with no rows, whose domain is the input of a scan, in its order.
struct Prologue {
  const FusedKernel& kernel;
  const FusedLaunch& launch;
  int slot;  ///< Its only Store, which is dense, and is the scan's input and result.
};

}  // namespace ferrule::detail
