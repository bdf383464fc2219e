// LU, Cholesky and QR, and the solutions and inverses that come from them.
#include <cmath>
#include <limits>
#include <numeric>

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
using lapack::call;
using lapack::Routine;

namespace {

/// With a triangle, only that part of `a` is read.
Array solve_for(std::string_view op, const Array& a, const Array& b,
                std::optional<Triangle> triangle) {
  if (b.ndim() == 1) return squeeze(solve_for(op, a, expand_dims(b, 1), triangle), -1);
  const Dtype dtype = promote_types(a.dtype(), b.dtype());
  const MatrixSizes sizes(op, astype(a, dtype), Shapes::Square);
  if (b.ndim() == 0 || b.shape(-2) != sizes.rows)
    refuse(op, "a has shape {} and b has shape {}, but they need as many rows.", a.shape(),
           b.shape());
  const MatrixSizes sides(op, astype(b, dtype), Shapes::Any);
  const Shape batch = common_shape(op, Shape(a.shape().begin(), a.shape().end() - 2),
                                   Shape(b.shape().begin(), b.shape().end() - 2));
  const auto spread = [&](const Array& x) {
    Shape shape = batch;
    shape.append(x.shape().end() - 2, x.shape().end());
    return broadcast_to(astype(x, dtype), shape);
  };
  const auto run = [=]<typename T>(const Problem& problem, std::type_identity<T>) {
    const int n = sizes.rows;
    T* x = problem.output<T>(0);
    std::copy_n(problem.input<T>(1), sides.elements, x);
    if (!triangle) std::copy_n(problem.input<T>(0), sizes.elements, problem.scratch<T>(0));
    const int info = triangle ? call<T>(Routine::Trtrs, *triangle == Triangle::Upper ? 'U' : 'L',
                                        'N', 'N', n, sides.columns, problem.input<T>(0), n, x, n)
                              : call<T>(Routine::Gesv, n, sides.columns, problem.scratch<T>(0), n,
                                        problem.scratch<int>(1), x, n);
    if (info != 0) fail_on_values(op, "a matrix is singular. pinv gives a least-squares answer.");
  };
  const Arrays operands{spread(a), spread(b)};
  Arrays solution =
      run_batched({op,
                   operands,
                   {{{sides.rows, sides.columns}, dtype}},
                   {{triangle ? 0 : sizes.elements, dtype}, {sizes.rows, Dtype::Int32}},
                   for_reals(dtype, run)});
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
  return solve_for(op, a, identity(MatrixSizes(op, a, Shapes::Square).rows, a.dtype()), triangle);
}

/// Both factors, the pivots, and the row of L for each row of `a`.
std::vector<Array> factor_lu(std::string_view op, const Array& a) {
  const MatrixSizes sizes(op, a, Shapes::Any);
  const auto run = [=]<typename T>(const Problem& problem, std::type_identity<T>) {
    int* pivots = problem.output<int>(1);
    std::copy_n(problem.input<T>(0), sizes.elements, problem.output<T>(0));
    call<T>(Routine::Getrf, sizes.rows, sizes.columns, problem.output<T>(0), sizes.rows, pivots);
    int* rows = problem.output<int>(2);
    std::iota(rows, rows + sizes.rows, 0);
    for (int i = sizes.least; i-- > 0;) {
      // With NaN in the matrix, some libraries give a pivot out of range.
      pivots[i] = std::clamp(pivots[i] - 1, i, sizes.rows - 1);
      std::swap(rows[i], rows[pivots[i]]);
    }
  };
  Arrays parts = run_batched({op,
                              {a},
                              {{{sizes.rows, sizes.columns}, a.dtype()},
                               {{sizes.least}, Dtype::UInt32},
                               {{sizes.rows}, Dtype::UInt32}},
                              {},
                              for_reals(a.dtype(), run)});
  const auto tangents = [op](const Array& x, const Array& tangent) {
    const Arrays again = factor_lu(op, x);
    return lu_tangents(again[0], again[2], tangent);
  };
  parts[0] = with_tangents(a, {parts[0]}, tangents).front();
  return parts;
}

/// For a matrix that LAPACK refuses: a column whose pivot is within rounding of 0 becomes zeros.
template <typename T>
void factor_semidefinite(T* a, std::int64_t n) {
  T largest = 0;
  for (std::int64_t j = 0; j < n; ++j) largest = std::max(largest, a[j * n + j]);
  const T noise = largest * static_cast<T>(n) * std::numeric_limits<T>::epsilon();
  const T most_left_over = std::sqrt(noise) * std::sqrt(largest);
  for (std::int64_t j = 0; j < n; ++j) {
    T* column = a + j * n;
    if (!(column[j] > noise)) {
      if (!std::all_of(column + j, column + n, [&](T x) { return std::abs(x) <= most_left_over; }))
        fail_on_values("cholesky", "a matrix is not positive semi-definite.");
      std::fill(column + j, column + n, T{0});
      continue;
    }
    const T root = std::sqrt(column[j]);
    for (std::int64_t i = j; i < n; ++i) column[i] /= root;
    for (std::int64_t k = j + 1; k < n; ++k) {
      for (std::int64_t i = k; i < n; ++i) a[k * n + i] -= column[i] * column[k];
    }
  }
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
  const MatrixSizes sizes("cholesky", a, Shapes::Square);
  if (triangle == Triangle::Upper) return matrix_transpose(cholesky(matrix_transpose(a)));
  const auto run = [=]<typename T>(const Problem& problem, std::type_identity<T>) {
    T* factor = problem.output<T>(0);
    std::copy_n(problem.input<T>(0), sizes.elements, factor);
    if (call<T>(Routine::Potrf, 'L', sizes.rows, factor, sizes.rows) == 0) return;
    std::copy_n(problem.input<T>(0), sizes.elements, factor);
    factor_semidefinite(factor, sizes.rows);
  };
  Array factor = tril(
      run_batched(
          {"cholesky", {a}, {{{sizes.rows, sizes.rows}, a.dtype()}}, {}, for_reals(a.dtype(), run)})
          .front());
  return with_tangents(a, {std::move(factor)}, cholesky_tangents).front();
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
  const MatrixSizes sizes("qr", a, Shapes::Any);
  const Dtype dtype = a.dtype();
  const std::int64_t work = block_columns * sizes.columns;
  const auto run = [=]<typename T>(const Problem& problem, std::type_identity<T>) {
    const int m = sizes.rows;
    T* q = problem.output<T>(0);
    T* r = problem.output<T>(1);
    T* scales = problem.scratch<T>(0);
    std::copy_n(problem.input<T>(0), sizes.elements, r);
    call<T>(Routine::Geqrf, m, sizes.columns, r, m, scales, problem.scratch<T>(1),
            static_cast<int>(work));
    std::copy_n(r, m * sizes.least, q);
    call<T>(Routine::Orgqr, m, sizes.least, sizes.least, q, m, scales, problem.scratch<T>(1),
            static_cast<int>(work));
  };
  const std::vector<Array> parts =
      run_batched({"qr",
                   {a},
                   {{{sizes.rows, sizes.least}, dtype}, {{sizes.rows, sizes.columns}, dtype}},
                   {{sizes.least, dtype}, {work, dtype}},
                   for_reals(dtype, run)});
  const Arrays factors = with_tangents(
      a, {parts[0], triu(slice_axis(parts[1], a.ndim() - 2, {0, sizes.least}))}, qr_tangents);
  return {factors[0], factors[1]};
}

}  // namespace ferrule::linalg
