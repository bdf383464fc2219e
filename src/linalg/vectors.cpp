// Norms and the cross product.
#include <algorithm>
#include <cmath>

#include "ferrule/linalg.h"
#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/reduce/norms.h"
#include "runtime/device_scope.h"

namespace ferrule::linalg {

using namespace detail;

namespace {

// These keep the axes.

/// The largest of no magnitudes is 0.
Array extreme(const Array& sizes, int axis, double order) {
  if (order < 0) return min(sizes, axis, true);
  return sizes.shape(axis) == 0 ? sum(sizes, axis, true) : max(sizes, axis, true);
}

Array vector_norm(const Array& a, double order, int axis) {
  const Array sizes = abs(a);
  if (std::isinf(order)) return extreme(sizes, axis, order);
  if (order == 0) return sum(astype(a != 0, sizes.dtype()), axis, true);
  if (order == 1) return sum(sizes, axis, true);
  if (a.size() == 0) return power(sum(sizes, axis, true), 1 / order);
  // Measured by the element that counts most, no power overflows. Small orders need no such scale.
  Array scale = ones({});
  if (order < 0 || order > 1) scale = stop_gradient(extreme(sizes, axis, order));
  const Array ratios = sizes / where(scale == 0 || isinf(scale), 1, scale);
  // The guards are inside too, so that no derivative meets a power of 0.
  const auto raised = [](const Array& base, double exponent) {
    return where(base == 0, 0, power(where(base == 0, 1, base), exponent));
  };
  const Array length = raised(sum(raised(ratios, order), axis, true), 1 / order);
  return where(scale == 0 || isinf(scale), scale, length * scale);
}

Array matrix_norm(const Array& a, const NormOrder& order, int rows, int columns) {
  const double* number = std::get_if<double>(&order);
  if (number == nullptr || std::abs(*number) == 2) {
    const Array matrices =
        moveaxis(moveaxis(a, std::max(rows, columns), -1), std::min(rows, columns), -2);
    const Array values = abs(svdvals(matrices));  // For its slope of 0 at 0.
    return expand_dims(
        squeeze(number == nullptr ? sum(values, -1, true) : extreme(values, -1, *number), -1),
        {rows, columns});
  }
  if (std::abs(*number) == 1) return extreme(sum(abs(a), rows, true), columns, *number);
  if (std::isinf(*number)) return extreme(sum(abs(a), columns, true), rows, *number);
  refuse("norm", "a matrix has no norm of order {}. Use 1, 2 or inf, or their negatives.", *number);
}

}  // namespace

Array norm(const Array& a, NormOrder order, const AxisChoice& choice, bool keepdims,
           StreamOrDevice where) {
  const DeviceScope scope(where);
  const Axes axes = choice.listed() != nullptr ? checked_axes("norm", *choice.listed(), a.ndim())
                                               : chosen_axes("norm", {}, a.ndim());
  const bool is_plain = std::holds_alternative<std::monostate>(order);
  const bool is_vector = axes.size() == 1 && std::holds_alternative<double>(order);
  if (!is_plain && !is_vector && axes.size() != 2) {
    refuse("norm",
           "this order does not suit {} axes of the shape {}. A number takes one or two, and a "
           "name two.",
           axes.size(), a.shape());
  }
  const Array x = astype(a, working_dtype(a.dtype()));
  const bool is_euclidean = is_plain || std::holds_alternative<Frobenius>(order) ||
                            (is_vector && std::get<double>(order) == 2);
  const Array kept = is_euclidean ? root_sum_of_squares(x, axes, a.dtype())
                     : is_vector  ? vector_norm(x, std::get<double>(order), axes[0])
                                  : matrix_norm(x, order, axes[0], axes[1]);
  const Array result = is_half(a.dtype()) ? astype(kept, a.dtype()) : kept;
  return keepdims ? result : squeeze(result, axes);
}

Array cross(const Array& a, const Array& b, int axis, StreamOrDevice where) {
  const DeviceScope scope(where);
  const Dtype dtype = promote_types(a.dtype(), b.dtype());
  const auto components = [&](const Array& x) {
    std::vector<Array> parts = unstack(astype(x, is_half(dtype) ? Dtype::Float32 : dtype),
                                       checked_axis("cross", axis, x.ndim()));
    if (parts.size() != 2 && parts.size() != 3)
      refuse("cross", "axis {} of the shapes {} and {} must have 2 or 3 elements.", axis, a.shape(),
             b.shape());
    if (parts.size() == 2) parts.push_back(zeros_like(parts[0]));
    return parts;
  };
  const std::vector<Array> p = components(a);
  const std::vector<Array> q = components(b);
  common_shape("cross", p[0].shape(), q[0].shape());
  return astype(
      stack({p[1] * q[2] - p[2] * q[1], p[2] * q[0] - p[0] * q[2], p[0] * q[1] - p[1] * q[0]},
            axis),
      dtype);
}

}  // namespace ferrule::linalg
