// An operand with strides.
#pragma once

#include "ferrule/shape.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// Elements laid over the domain of a launch.
struct Operand {
  Location data;
  Strides strides;
};

}  // namespace ferrule::detail
