// Derivatives for ops whose formulas have the right values, but not the right slopes everywhere.
#pragma once

#include <functional>
#include <string_view>

#include "ferrule/function.h"

namespace ferrule::detail {

/// For an element-wise op. `slopes` gives its derivative by each argument; for complex numbers, the
/// complex one.
Array with_slopes(const Arrays& arguments, Array result,
                  std::function<Arrays(const Arrays&)> slopes);
/// Differentiating it throws. `op` is static text.
Array without_derivative(std::string_view op, const Arrays& arguments, Array result);

/// The transpose of broadcasting and of promotion: sums a cotangent down to what `like` is.
Array summed_to(const Array& cotangent, const Array& like);

}  // namespace ferrule::detail
