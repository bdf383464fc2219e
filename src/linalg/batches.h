// Running a routine on each matrix of a batch.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/linalg_shape.h"
#include "ferrule/function.h"

namespace ferrule::detail {

enum class Shapes : std::uint8_t { Any, Square };
enum class Numbers : std::uint8_t { Real, ComplexToo };

void check_matrices(std::string_view op, const Array& a, Shapes shapes,
                    Numbers numbers = Numbers::Real);

/// The parts of the result, for checked inputs with the same leading axes. Indices are uint32. If
/// an input is empty, the parts are zeros. `op` is static text.
Arrays run_batched(std::string_view op, LinalgRoutine routine, const Arrays& inputs);

}  // namespace ferrule::detail
