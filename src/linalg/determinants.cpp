// Determinants, and their gradients: the cofactors.
#include "ferrule/linalg.h"
#include "ferrule/ops.h"
#include "graph/trace.h"
#include "linalg/batches.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"

namespace ferrule::linalg {

using namespace detail;

namespace {

/// Along a last axis: the determinant, its sign, and the logarithm of its magnitude.
Array determinant_parts(std::string_view op, const Array& given) {
  const Array a = astype(given, working_dtype(given.dtype()));
  check_matrices(op, a, Shapes::Square);
  const Array parts = run_batched(op, LinalgRoutine::Determinant, {a}).front();
  return astype(a.shape(-1) == 0 ? parts + Array{1, 1, 0} : parts, inexact_dtype(given.dtype()));
}

Array cofactors(const Array& given) {
  const Array a = astype(given, working_dtype(given.dtype()));
  const std::int64_t n = a.shape(-1);
  Arrays result = run_batched("det", LinalgRoutine::Cofactors, {a});
  // A cofactor is linear in each column but its own, so the tangent is a sum over columns that are
  // replaced by their tangents. That holds for singular matrices too. A Hessian is symmetric, so it
  // serves both modes.
  const auto forward = [n](const Arrays& in, const Arrays& t) {
    const Array is_replaced = expand_dims(identity(n, Dtype::Bool), 1);
    const Array each = cofactors(where(is_replaced, expand_dims(t[0], -3), expand_dims(in[0], -3)));
    return Arrays{sum(where(is_replaced, 0, each), -3)};
  };
  const auto backward = [=](const Arrays& in, const Arrays& cotangents, const Arrays& /*results*/) {
    return forward(in, cotangents);
  };
  return with_rules({a}, std::move(result), {backward, forward}).front();
}

/// For a number of each matrix, whose gradient `slopes` gives.
Array with_gradient(const Array& a, Array result, Array (*slopes)(const Array&)) {
  const auto backward = [=](const Arrays& in, const Arrays& cotangents, const Arrays& /*results*/) {
    return Arrays{expand_dims(cotangents[0], {-1, -2}) * slopes(in[0])};
  };
  const auto forward = [=](const Arrays& in, const Arrays& t) {
    return Arrays{sum(t[0] * slopes(in[0]), {-1, -2})};
  };
  return with_rules({a}, {std::move(result)}, {backward, forward}).front();
}

}  // namespace

Array det(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  return with_gradient(a, take(determinant_parts("det", a), 0, -1), cofactors);
}

std::pair<Array, Array> slogdet(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  const Array parts = determinant_parts("slogdet", a);
  return {stop_gradient(take(parts, 1, -1)),
          with_gradient(a, take(parts, 2, -1), [](const Array& x) {
            return matrix_transpose(inv(astype(x, working_dtype(x.dtype()))));
          })};
}

}  // namespace ferrule::linalg
