// Determinants, and their gradients: the cofactors.
#include <cmath>
#include <numbers>
#include <optional>

#include "ferrule/linalg.h"
#include "ferrule/ops.h"
#include "graph/trace.h"
#include "linalg/batches.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"

namespace ferrule::linalg {

using namespace detail;
using lapack::call;
using lapack::Routine;

namespace {

/// A product whose exponent is kept apart, so that it never leaves the range.
struct Product {
  double fraction = 1;
  std::int64_t exponent = 0;

  void multiply(double factor) {
    int own = 0;
    int joint = 0;
    fraction = std::frexp(fraction * std::frexp(factor, &own), &joint);
    exponent += own + joint;
  }
  /// Times `factor` * 2^shift.
  [[nodiscard]] double value(double factor = 1, int shift = 0) const {
    return std::ldexp(fraction * factor,
                      static_cast<int>(std::clamp<std::int64_t>(exponent + shift, -9999, 9999)));
  }
};

/// Copies a matrix, equilibrated if it has extreme elements: rows and then columns are divided by
/// powers of two, whose 2n exponents go to `shifts`. Returns the product of those powers.
template <typename T>
Product equilibrate(const T* a, std::int64_t n, T* copy, int* shifts) {
  std::copy_n(a, n * n, copy);
  std::fill_n(shifts, 2 * n, 0);
  const auto is_plain = [](T x) {
    return x == 0 || (std::abs(x) > 0x1p-40 && std::abs(x) < 0x1p40);
  };
  if (std::all_of(a, a + n * n, is_plain)) return {};
  Product powers;
  for (std::int64_t line = 0; line < 2 * n; ++line) {
    std::optional<int> highest;
    for (std::int64_t k = 0; k < n; ++k) {
      const T x = line < n ? a[k * n + line] : a[(line - n) * n + k];
      if (x != 0 && std::isfinite(x))
        highest = std::max(highest, std::optional(std::ilogb(x) - (line < n ? 0 : shifts[k])));
    }
    powers.exponent += shifts[line] = highest.value_or(0);
  }
  for (std::int64_t i = 0; i < n * n; ++i)
    copy[i] = std::ldexp(a[i], -shifts[i % n] - shifts[n + i / n]);
  return powers;
}

/// Factors `a` in place, and multiplies `product` by the sign of its permutation.
template <typename T>
void factor(T* a, int n, int* pivots, Product& product) {
  if (n > 0) call<T>(Routine::Getrf, n, n, a, n, pivots);
  for (int i = 0; i < n; ++i) {
    // With NaN in the matrix, some libraries give a pivot out of range.
    pivots[i] = std::clamp(pivots[i] - 1, i, n - 1);
    if (pivots[i] != i) product.fraction = -product.fraction;
  }
}

template <typename T>
void multiply_by_diagonal(const T* a, std::int64_t n, Product& product) {
  for (std::int64_t i = 0; i < n; ++i) product.multiply(a[i * n + i]);
}

/// Along a last axis: the determinant, its sign, and the logarithm of its magnitude.
Array determinant_parts(std::string_view op, const Array& given) {
  const Array a = astype(given, working_dtype(given.dtype()));
  const MatrixSizes sizes(op, a, Shapes::Square);
  const int n = sizes.rows;
  const auto run = [=]<typename T>(const Problem& problem, std::type_identity<T>) {
    T* lu = problem.scratch<T>(0);
    Product product = equilibrate(problem.input<T>(0), n, lu, problem.scratch<int>(1));
    factor(lu, n, problem.scratch<int>(1), product);
    multiply_by_diagonal(lu, n, product);
    const double size = std::abs(product.fraction);
    T* parts = problem.output<T>(0);
    parts[0] = static_cast<T>(product.value());
    parts[1] = static_cast<T>(size > 0 ? std::copysign(1, product.fraction) : size);
    parts[2] = static_cast<T>(std::log(2 * size) +
                              static_cast<double>(product.exponent - 1) * std::numbers::ln2);
  };
  const Array parts = run_batched({op,
                                   {a},
                                   {{{3}, a.dtype()}},
                                   {{sizes.elements, a.dtype()}, {2 * n, Dtype::Int32}},
                                   for_reals(a.dtype(), run)})
                          .front();
  return astype(n == 0 ? parts + Array{1, 1, 0} : parts, inexact_dtype(given.dtype()));
}

/// With P A = L U, the cofactors are det(P) P' inv(L') adj(U)'. If U is regular, adj(U) is its
/// determinant times its inverse. Otherwise adj(U) is its null vector on the right, times that on
/// the left, times one minor; and the inverse of U with ones for its zero pivots holds those
/// vectors.
template <typename T>
void find_cofactors(const Problem& problem, int size) {
  const std::int64_t n = size;
  T* out = problem.output<T>(0);
  T* lu = problem.scratch<T>(0);
  T* minor = problem.scratch<T>(1);
  int* shifts = problem.scratch<int>(2);
  int* pivots = shifts + 2 * n;
  Product product = equilibrate(problem.input<T>(0), n, lu, shifts);
  factor(lu, size, pivots, product);
  std::int64_t first = n;
  std::int64_t last = -1;
  for (std::int64_t i = 0; i < n; ++i) {
    if (lu[i * n + i] != 0) continue;
    first = std::min(first, i);
    last = i;
  }
  if (last < 0) {
    multiply_by_diagonal(lu, n, product);
  } else {
    T* next = minor;
    for (std::int64_t i = 0; i < n * n; ++i) {
      if (i / n != first && i % n != last) *next++ = i % n <= i / n ? lu[i] : 0;
    }
    factor(minor, size - 1, pivots + n, product);
    multiply_by_diagonal(minor, n - 1, product);
    product.multiply((first + last) % 2 == 0 ? 1 : -1);
    for (std::int64_t i = 0; i < n; ++i) lu[i * n + i] += lu[i * n + i] == 0 ? 1 : 0;
  }
  std::fill_n(out, n * n, T{0});
  if (product.fraction == 0) return;
  for (std::int64_t i = 0; i < n; ++i) out[i * n + i] = 1;
  call<T>(Routine::Trtrs, 'U', 'T', 'N', size, size, lu, size, out, size);
  if (last >= 0) {
    std::copy_n(out, n * n, minor);
    for (std::int64_t i = 0; i < n * n; ++i)
      out[i] = minor[last * n + i % n] * minor[i / n * n + first];
  }
  call<T>(Routine::Trtrs, 'L', 'T', 'U', size, size, lu, size, out, size);
  for (std::int64_t j = 0; j < n; ++j) {
    T* column = out + j * n;
    for (std::int64_t i = n; i-- > 0;) std::swap(column[i], column[pivots[i]]);
    for (std::int64_t i = 0; i < n; ++i)
      column[i] = static_cast<T>(product.value(column[i], -shifts[i] - shifts[n + j]));
  }
}

Array cofactors(const Array& given) {
  const Array a = astype(given, working_dtype(given.dtype()));
  const MatrixSizes sizes("det", a, Shapes::Square);
  const int n = sizes.rows;
  const auto run = [n]<typename T>(const Problem& problem, std::type_identity<T>) {
    find_cofactors<T>(problem, n);
  };
  const Scratch matrix{sizes.elements, a.dtype()};
  Arrays result = run_batched({"det",
                               {a},
                               {{{n, n}, a.dtype()}},
                               {matrix, matrix, {4 * std::int64_t{n}, Dtype::Int32}},
                               for_reals(a.dtype(), run)});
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
