// A selection's launch.
#pragma once

#include <cstdint>

#include "base/selection_shape.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// From dense rows to their indices, in uint32.
struct SelectionLaunch {
  SelectionShape shape;
  Location input;
  Location out;

  [[nodiscard]] Work work() const {
    return {shape.rows * (shape.length * size_of(shape.dtype) + shape.count() * 4), 0};
  }
};

}  // namespace ferrule::detail
