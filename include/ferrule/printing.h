// Arrays as text, in MLX's layout: `array([1.5, 2], dtype=float32)`.
#pragma once

#include <iosfwd>
#include <optional>
#include <string>

#include "ferrule/array.h"

namespace ferrule {

/// Evaluates the array. Of a long axis, three elements at each end are shown. Floats have six
/// significant digits, unless `decimals` is given.
std::string to_string(const Array& a, std::optional<int> decimals = {});
/// A stream in `std::fixed` gives its precision as the decimals.
std::ostream& operator<<(std::ostream& out, const Array& a);

}  // namespace ferrule
