// Linear algebra over the last two axes; the others are a batch.
//
// Factorizations run on the device that is named: small matrices in ferrule's kernels, and large
// ones in LAPACK or cuSOLVER, which are found at run time. What a GPU has no way to do runs on the
// CPU, and without LAPACK throws BackendError. They take float32 and float64, and `svd` and the
// eigenvalue problems complex64 too. For a matrix that has no such factorization, the result and
// all that is computed from it throw Error when they are evaluated.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>

#include "ferrule/ops/arguments.h"

namespace ferrule::linalg {

enum class Triangle : std::uint8_t { Lower, Upper };

/// The sum of the singular values.
struct Nuclear {};
struct Frobenius {};
using NormOrder = std::variant<std::monostate, double, Frobenius, Nuclear>;

/// As NumPy's: of vectors along one axis, or of matrices along two. With no order, the root of the
/// sum of squares over any axes.
Array norm(const Array& a, NormOrder order = {}, const AxisChoice& axes = {}, bool keepdims = false,
           StreamOrDevice where = {});
/// Of vectors with 3 elements; those with 2 get a third of 0.
Array cross(const Array& a, const Array& b, int axis = -1, StreamOrDevice where = {});

/// x with a @ x = b, where `b` is one vector, or matrices.
Array solve(const Array& a, const Array& b, StreamOrDevice where = {});
Array solve_triangular(const Array& a, const Array& b, Triangle triangle = Triangle::Lower,
                       StreamOrDevice where = {});
Array inv(const Array& a, StreamOrDevice where = {});
Array tri_inv(const Array& a, Triangle triangle = Triangle::Lower, StreamOrDevice where = {});
/// The Moore-Penrose inverse. Singular values within rounding of 0 count as 0.
Array pinv(const Array& a, StreamOrDevice where = {});
/// These two take any real dtype.
Array det(const Array& a, StreamOrDevice where = {});
/// The determinant's sign, and the logarithm of its magnitude.
std::pair<Array, Array> slogdet(const Array& a, StreamOrDevice where = {});

/// Of a positive semi-definite matrix, of which only that triangle is read.
Array cholesky(const Array& a, Triangle triangle = Triangle::Lower, StreamOrDevice where = {});
/// The inverse of the matrix that has this Cholesky factor.
Array cholesky_inv(const Array& factor, Triangle triangle = Triangle::Lower,
                   StreamOrDevice where = {});

/// a = take(l, rows) @ u.
struct Lu {
  Array rows;
  Array l;
  Array u;
};
Lu lu(const Array& a, StreamOrDevice where = {});
/// Both factors in one matrix, and for each row in turn the one that it was swapped with.
std::pair<Array, Array> lu_factor(const Array& a, StreamOrDevice where = {});
/// Q has as many columns as `a` has columns or rows, whichever is fewer.
std::pair<Array, Array> qr(const Array& a, StreamOrDevice where = {});

/// Thin bases have only as many vectors as there are values.
enum class Bases : std::uint8_t { Square, Thin };

/// The values fall.
struct Svd {
  Array u;
  Array s;
  Array vt;
};
Svd svd(const Array& a, Bases bases, StreamOrDevice where = {});
/// With square bases.
Svd svd(const Array& a, StreamOrDevice where = {});
Array svdvals(const Array& a, StreamOrDevice where = {});

/// The eigenvalues, and the eigenvectors as columns, in complex64.
std::pair<Array, Array> eig(const Array& a, StreamOrDevice where = {});
Array eigvals(const Array& a, StreamOrDevice where = {});
/// Of a Hermitian matrix, of which only that triangle is read. The values are real, and rise.
std::pair<Array, Array> eigh(const Array& a, Triangle triangle = Triangle::Lower,
                             StreamOrDevice where = {});
Array eigvalsh(const Array& a, Triangle triangle = Triangle::Lower, StreamOrDevice where = {});

}  // namespace ferrule::linalg

namespace ferrule::random {

/// float32 vectors along a last axis. `shape` and the leading axes of the two parameters broadcast.
Array multivariate_normal(const Array& mean, const Array& covariance, const Shape& shape = {},
                          const std::optional<Array>& key = {}, StreamOrDevice where = {});

}  // namespace ferrule::random
