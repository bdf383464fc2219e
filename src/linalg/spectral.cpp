// Singular values and eigenvalues, and what is made from them.
#include <cmath>
#include <limits>

#include "ferrule/linalg.h"
#include "ferrule/ops.h"
#include "ferrule/random.h"
#include "linalg/batches.h"
#include "linalg/tangents.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

/// The values, and then any bases.
Arrays singular(std::string_view op, const Array& a, LinalgRoutine routine) {
  check_matrices(op, a, Shapes::Any, Numbers::ComplexToo);
  Arrays parts = run_batched(op, routine, {a});
  parts[0] = real(parts[0]);
  return parts;
}

/// The values, and then any vectors.
Arrays hermitian(std::string_view op, const Array& a, linalg::Triangle triangle,
                 LinalgRoutine routine) {
  check_matrices(op, a, Shapes::Square, Numbers::ComplexToo);
  Arrays parts = run_batched(op, routine, {triangle == linalg::Triangle::Upper ? adjoint(a) : a});
  parts[0] = real(parts[0]);
  return parts;
}

/// The same.
Arrays general(std::string_view op, const Array& a, LinalgRoutine routine) {
  check_matrices(op, a, Shapes::Square, Numbers::ComplexToo);
  return run_batched(op, routine, {a});
}

/// The inverse of eigenvectors. It is NaN for those of a defective matrix, which are no basis.
Array dual_basis(const Array& vectors) {
  const Array dual = linalg::pinv(vectors);
  const Array rank = real(sum(dual * matrix_transpose(vectors), {-2, -1}, true));
  return where(rank > static_cast<double>(vectors.shape(-1)) - 0.5, 1.0, NAN) * dual;
}

/// As many as `general` or `hermitian` gave.
Arrays with_eigen_tangents(const Array& a, Arrays parts, std::optional<linalg::Triangle> triangle) {
  const auto tangents = [triangle, count = parts.size()](const Array& x, const Array& tangent,
                                                         const Array& is_used) {
    const auto [values, vectors] = triangle ? linalg::eigh(x, *triangle) : linalg::eig(x);
    Array whole = tangent;
    if (triangle) {
      const Array lower = *triangle == linalg::Triangle::Upper ? adjoint(tangent) : tangent;
      const Array half = (tril(lower) + tril(lower, -1)) * 0.5;
      whole = half + adjoint(half);
    }
    const Arrays both = eigen_tangents(
        values, vectors, triangle ? adjoint(vectors) : dual_basis(vectors), whole, is_used);
    return count == 1 ? Arrays{both[0]} : both;
  };
  return with_spectral_tangents(a, std::move(parts), tangents);
}

Arrays with_singular_tangents(const Array& a, Arrays parts, linalg::Bases bases) {
  const auto tangents = [bases, count = parts.size()](const Array& x, const Array& tangent,
                                                      const Array& is_used) {
    const auto [u, values, vt] = linalg::svd(x, bases);
    const Arrays all = svd_tangents(values, u, vt, tangent, is_used);
    return count == 1 ? Arrays{all[0]} : all;
  };
  return with_spectral_tangents(a, std::move(parts), tangents);
}

}  // namespace

linalg::Svd linalg::svd(const Array& a, StreamOrDevice where) {
  return svd(a, Bases::Square, where);
}

linalg::Svd linalg::svd(const Array& a, Bases bases, StreamOrDevice where) {
  const DeviceScope scope(where);
  const LinalgRoutine routine = bases == Bases::Thin ? LinalgRoutine::ThinSvd : LinalgRoutine::Svd;
  const Arrays parts = with_singular_tangents(a, singular("svd", a, routine), bases);
  const auto basis = [&](const Array& part) {
    return a.size() == 0 ? full_like(part, eye(part.shape(-2), part.shape(-1))) : part;
  };
  return {basis(parts[1]), parts[0], basis(parts[2])};
}

Array linalg::svdvals(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  return with_singular_tangents(a, singular("svd", a, LinalgRoutine::Svdvals), Bases::Thin).front();
}

Array linalg::pinv(const Array& a, StreamOrDevice stream) {
  const DeviceScope scope(stream);
  const std::vector<Array> parts = singular("pinv", a, LinalgRoutine::ThinSvd);
  if (a.size() == 0) return matrix_transpose(a);
  const Array& values = parts[0];
  const double epsilon = a.dtype() == Dtype::Float64 ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon();
  const Array noise =
      max(values, -1, true) * (epsilon * static_cast<double>(std::max(a.shape(-2), a.shape(-1))));
  const Array inverses = where(values > noise, 1 / values, 0);
  const Array result = matmul(adjoint(parts[2]) * expand_dims(inverses, -2), adjoint(parts[1]));
  return with_tangents(a, {result}, pinv_tangents).front();
}

std::pair<Array, Array> linalg::eig(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  const std::vector<Array> parts =
      with_eigen_tangents(a, general("eig", a, LinalgRoutine::Eig), {});
  return {parts[0], parts[1]};
}

Array linalg::eigvals(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  return with_eigen_tangents(a, general("eigvals", a, LinalgRoutine::Eigvals), {}).front();
}

std::pair<Array, Array> linalg::eigh(const Array& a, Triangle triangle, StreamOrDevice where) {
  const DeviceScope scope(where);
  const std::vector<Array> parts =
      with_eigen_tangents(a, hermitian("eigh", a, triangle, LinalgRoutine::Eigh), triangle);
  return {parts[0], parts[1]};
}

Array linalg::eigvalsh(const Array& a, Triangle triangle, StreamOrDevice where) {
  const DeviceScope scope(where);
  return with_eigen_tangents(a, hermitian("eigvalsh", a, triangle, LinalgRoutine::Eigvalsh),
                             triangle)
      .front();
}

Array random::multivariate_normal(const Array& mean, const Array& covariance, const Shape& shape,
                                  const std::optional<Array>& key, StreamOrDevice where) {
  constexpr std::string_view op = "multivariate_normal";
  const DeviceScope scope(where);
  const Array spread = astype(covariance, Dtype::Float32);
  check_matrices(op, spread, Shapes::Square);
  if (mean.ndim() == 0 || mean.shape(-1) != spread.shape(-1))
    refuse(op, "the mean has shape {} and the covariance {}, whose last axes must match.",
           mean.shape(), covariance.shape());
  Shape drawn = shape;
  drawn.push_back(spread.shape(-1));
  drawn = common_shape(op, common_shape(op, drawn, mean.shape()),
                       Shape(spread.shape().begin(), spread.shape().end() - 1));
  // The symmetric root, which does not depend on the signs of the bases.
  const std::vector<Array> parts = singular(op, spread, LinalgRoutine::ThinSvd);
  const Array root = matmul(parts[1] * expand_dims(sqrt(parts[0]), -2), parts[2]);
  const Array noise = normal(drawn, Dtype::Float32, {}, {}, key);
  return astype(mean, Dtype::Float32) + squeeze(matmul(expand_dims(noise, -2), root), -2);
}

}  // namespace ferrule
