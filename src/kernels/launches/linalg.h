// The launch of a routine of linear algebra.
#pragma once

#include <cstdint>

#include "base/linalg_shape.h"
#include "kernels/encoder.h"
#include "kernels/linalg/linalg_parameters.device.h"

namespace ferrule::detail {

/// The rows of each matrix or its columns have a stride of 1, and do not overlap.
struct LinalgLaunch {
  LinalgShape shape;
  Location a;
  Location b;  ///< The right-hand sides, or `a` again.
  shader::MatrixStrides a_strides;
  shader::MatrixStrides b_strides;
  Location out;
  /// If it has a buffer: an int64 that gets a `shader::Fault`, and is otherwise not touched. The
  /// result is then undefined.
  Location fault;

  [[nodiscard]] shader::MatrixBatch batch() const {
    return {shape.count,
            a_strides,
            b_strides,
            shape.result_size(),
            static_cast<int>(shape.rows),
            static_cast<int>(shape.columns),
            static_cast<int>(shape.sides)};
  }
  [[nodiscard]] Arg fault_argument() const {
    return fault.buffer != nullptr ? fault.write() : unused_argument(*out.buffer);
  }
  /// The operations are a rough count.
  [[nodiscard]] Work work() const {
    const std::uint64_t elements = shape.count * shape.rows * shape.columns;
    const std::uint64_t steps = shape.is_triangular_solve() ? shape.sides
                                : shape.is_spectral()       ? 32 * shape.least() + 256
                                                            : shape.least() + 2 * shape.sides;
    return {(elements + shape.count * shape.result_size()) * size_of(shape.dtype),
            elements * steps};
  }
};

}  // namespace ferrule::detail
