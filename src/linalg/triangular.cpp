// LU, Cholesky and QR, and the solutions and inverses that come from them.
#include "ferrule/linalg.h"
#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "graph/trace.h"
#include "linalg/batches.h"
#include "linalg/tangents.h"
#include "ops/checks.h"
#include "ops/indexing/windows.h"
#include "runtime/device_scope.h"

namespace ferrule::linalg {

using namespace detail;

namespace {

/// With a triangle, only that part of `a` is read.
Array solve_for(std::string_view op, const Array& a, const Array& b,
                std::optional<Triangle> triangle) {
  if (b.ndim() == 1) return squeeze(solve_for(op, a, expand_dims(b, 1), triangle), -1);
  const Dtype dtype = promote_types(a.dtype(), b.dtype());
  check_matrices(op, astype(a, dtype), Shapes::Square);
  if (b.ndim() == 0 || b.shape(-2) != a.shape(-2))
    refuse(op, "a has shape {} and b has shape {}, but they need as many rows.", a.shape(),
           b.shape());
  check_matrices(op, astype(b, dtype), Shapes::Any);
  const Shape batch = common_shape(op, Shape(a.shape().begin(), a.shape().end() - 2),
                                   Shape(b.shape().begin(), b.shape().end() - 2));
  const auto spread = [&](const Array& x) {
    Shape shape = batch;
    shape.append(x.shape().end() - 2, x.shape().end());
    return broadcast_to(astype(x, dtype), shape);
  };
  const Arrays operands{spread(a), spread(b)};
  Arrays solution = run_batched(op,
                                !triangle                      ? LinalgRoutine::Solve
                                : *triangle == Triangle::Upper ? LinalgRoutine::SolveUpper
                                                               : LinalgRoutine::SolveLower,
                                operands);
  const auto part = [triangle](const Array& x) {
    return !triangle ? x : *triangle == Triangle::Upper ? triu(x) : tril(x);
  };
  const auto backward = [=](const Arrays& in, const Arrays& cotangents, const Arrays& x) {
    const std::optional<Triangle> other =
        triangle ? std::optional(*triangle == Triangle::Upper ? Triangle::Lower : Triangle::Upper)
                 : std::nullopt;
    const Array y = solve_for(op, matrix_transpose(in[0]), cotangents[0], other);
    return Arrays{-part(matmul(y, matrix_transpose(x[0]))), y};
  };
  const auto forward = [=](const Arrays& in, const Arrays& t) {
    return Arrays{solve_for(
        op, in[0], t[1] - matmul(part(t[0]), solve_for(op, in[0], in[1], triangle)), triangle)};
  };
  return with_rules(operands, std::move(solution), {backward, forward}).front();
}

Array inverse(std::string_view op, const Array& a, std::optional<Triangle> triangle) {
  check_matrices(op, a, Shapes::Square);
  return solve_for(op, a, identity(a.shape(-1), a.dtype()), triangle);
}

/// Both factors, the pivots, and the row of L for each row of `a`.
std::vector<Array> factor_lu(std::string_view op, const Array& a) {
  check_matrices(op, a, Shapes::Any);
  Arrays parts = run_batched(op, LinalgRoutine::Lu, {a});
  const auto tangents = [op](const Array& x, const Array& tangent) {
    const Arrays again = factor_lu(op, x);
    return lu_tangents(again[0], again[2], tangent);
  };
  parts[0] = with_tangents(a, {parts[0]}, tangents).front();
  return parts;
}

}  // namespace

Array solve(const Array& a, const Array& b, StreamOrDevice where) {
  const DeviceScope scope(where);
  return solve_for("solve", a, b, std::nullopt);
}

Array solve_triangular(const Array& a, const Array& b, Triangle triangle, StreamOrDevice where) {
  const DeviceScope scope(where);
  return solve_for("solve_triangular", a, b, triangle);
}

Array inv(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  return inverse("inv", a, std::nullopt);
}

Array tri_inv(const Array& a, Triangle triangle, StreamOrDevice where) {
  const DeviceScope scope(where);
  return inverse("tri_inv", a, triangle);
}

Array cholesky(const Array& a, Triangle triangle, StreamOrDevice where) {
  const DeviceScope scope(where);
  check_matrices("cholesky", a, Shapes::Square);
  if (triangle == Triangle::Upper) return matrix_transpose(cholesky(matrix_transpose(a)));
  return with_tangents(a, run_batched("cholesky", LinalgRoutine::Cholesky, {a}), cholesky_tangents)
      .front();
}

Array cholesky_inv(const Array& factor, Triangle triangle, StreamOrDevice where) {
  const DeviceScope scope(where);
  const Array half = inverse("cholesky_inv", factor, triangle);
  return triangle == Triangle::Upper ? matmul(half, matrix_transpose(half))
                                     : matmul(matrix_transpose(half), half);
}

Lu lu(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  const std::vector<Array> parts = factor_lu("lu", a);
  const std::int64_t least = parts[1].shape(-1);
  return {a.size() == 0 ? full_like(parts[2], arange(a.shape(-2))) : parts[2],
          tril(slice_axis(parts[0], a.ndim() - 1, {0, least}), -1) +
              eye(a.shape(-2), least, 0, a.dtype()),
          triu(slice_axis(parts[0], a.ndim() - 2, {0, least}))};
}

std::pair<Array, Array> lu_factor(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  const std::vector<Array> parts = factor_lu("lu_factor", a);
  return {parts[0], parts[1]};
}

std::pair<Array, Array> qr(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  check_matrices("qr", a, Shapes::Any);
  const Arrays factors = with_tangents(a, run_batched("qr", LinalgRoutine::Qr, {a}), qr_tangents);
  return {factors[0], factors[1]};
}

}  // namespace ferrule::linalg
