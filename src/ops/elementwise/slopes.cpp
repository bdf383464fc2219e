#include "ops/elementwise/slopes.h"

#include "ferrule/ops.h"
#include "graph/trace.h"
#include "ops/checks.h"

namespace ferrule::detail {

Array with_slopes(const Arrays& arguments, Array result,
                  std::function<Arrays(const Arrays&)> slopes) {
  if (!is_traced(*result.node())) return result;
  const auto backward = [slopes](const Arrays& x, const Arrays& cotangents,
                                 const Arrays& /*outputs*/) {
    Arrays parts = slopes(x);
    for (std::size_t i = 0; i < x.size(); ++i)
      parts[i] = summed_to(cotangents[0] * conjugate(parts[i]), x[i]);
    return parts;
  };
  const auto forward = [slopes = std::move(slopes), dtype = result.dtype()](
                           const Arrays& x, const Arrays& tangents) {
    const Arrays parts = slopes(x);
    Array total = tangents[0] * parts[0];
    for (std::size_t i = 1; i < x.size(); ++i) total += tangents[i] * parts[i];
    return Arrays{astype(total, dtype)};
  };
  return with_rules(arguments, {std::move(result)}, {backward, forward}).front();
}

Array without_derivative(std::string_view op, const Arrays& arguments, Array result) {
  return with_slopes(arguments, std::move(result), [op](const Arrays& /*x*/) -> Arrays {
    refuse(op, "it has no derivative for complex numbers. Use stop_gradient, or index by argmax.");
  });
}

Array summed_to(const Array& cotangent, const Array& like) {
  if (cotangent.shape() == like.shape()) return astype(cotangent, like.dtype());
  const int added = cotangent.ndim() - like.ndim();
  Axes axes;
  for (int axis = 0; axis < cotangent.ndim(); ++axis) {
    if (cotangent.shape(axis) != (axis < added ? 1 : like.shape(axis - added)))
      axes.push_back(axis);
  }
  return astype(reshape(sum(cotangent, axes, true), like.shape()), like.dtype());
}

}  // namespace ferrule::detail
