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
using lapack::call;
using lapack::Complex;
using lapack::Routine;

namespace {

template <typename T>
constexpr bool is_complex = std::is_same_v<T, Complex>;

constexpr Dtype real_dtype(Dtype dtype) {
  return dtype == Dtype::Complex64 ? Dtype::Float32 : dtype;
}

/// LAPACK may loop for ever on NaN, or end the process.
template <typename T>
void copy_finite(std::string_view op, const T* from, std::int64_t count, T* to) {
  const auto is_finite = [](T x) {
    return std::isfinite(std::real(x)) && std::isfinite(std::imag(x));
  };
  if (!std::all_of(from, from + count, is_finite))
    fail_on_values(op, "a matrix has NaN or an infinity.");
  std::copy_n(from, count, to);
}

void check_converged(std::string_view op, int info) {
  if (info != 0) fail_on_values(op, "LAPACK's iteration did not converge.");
}

/// As gesdd names them.
enum class Vectors : char { None = 'N', Thin = 'S', Square = 'A' };

/// The values, and then any bases.
std::vector<Array> singular(std::string_view op, const Array& a, Vectors bases) {
  const MatrixSizes sizes(op, a, Shapes::Any, Numbers::ComplexToo);
  const Dtype dtype = a.dtype();
  const std::int64_t least = sizes.least;
  const std::int64_t most = std::max(sizes.rows, sizes.columns);
  const bool has_bases = bases != Vectors::None;
  const int u_columns = bases == Vectors::Square ? sizes.rows : sizes.least;
  const int vt_rows = bases == Vectors::Square ? sizes.columns : sizes.least;
  const std::int64_t work = (has_bases ? 4 * least * least : 0) + 10 * least + most +
                            block_columns * (least + (bases == Vectors::Square ? most : least));
  const std::int64_t real_work =
      dtype != Dtype::Complex64
          ? 0
          : least * (has_bases ? std::max(5 * least + 7, 2 * (most + least) + 1) : 7);
  std::vector<ArraySpec> outputs{{{least}, real_dtype(dtype)}};
  if (has_bases)
    outputs.insert(outputs.end(),
                   {{{sizes.rows, u_columns}, dtype}, {{vt_rows, sizes.columns}, dtype}});
  const auto run = [=]<typename T>(const Problem& problem, std::type_identity<T>) {
    T* copy = problem.scratch<T>(0);
    copy_finite(op, problem.input<T>(0), sizes.elements, copy);
    const auto solve = [&](auto... last) {
      return call<T>(Routine::Gesdd, static_cast<char>(bases), sizes.rows, sizes.columns, copy,
                     sizes.rows, problem.outputs[0], has_bases ? problem.output<T>(1) : copy,
                     sizes.rows, has_bases ? problem.output<T>(2) : copy, vt_rows,
                     problem.scratches[1], static_cast<int>(work), last...);
    };
    check_converged(op, is_complex<T> ? solve(problem.scratches[2], problem.scratches[3])
                                      : solve(problem.scratches[3]));
  };
  return run_batched({op,
                      {a},
                      outputs,
                      {{sizes.elements, dtype},
                       {work, dtype},
                       {real_work, Dtype::Float32},
                       {8 * least, Dtype::Int32}},
                      for_numbers(dtype, run)});
}

/// The values, and then any vectors.
std::vector<Array> hermitian(std::string_view op, const Array& a, linalg::Triangle triangle,
                             bool has_vectors) {
  const MatrixSizes sizes(op, a, Shapes::Square, Numbers::ComplexToo);
  const Dtype dtype = a.dtype();
  const int n = sizes.rows;
  const std::int64_t work = (has_vectors ? 2 * sizes.elements : 0) + (block_columns + 6) * n + 1;
  const std::int64_t integers = 5 * std::int64_t{n} + 3;
  std::vector<ArraySpec> outputs{{{n}, real_dtype(dtype)}};
  if (has_vectors) outputs.push_back({{n, n}, dtype});
  const auto run = [=]<typename T>(const Problem& problem, std::type_identity<T>) {
    T* copy = has_vectors ? problem.output<T>(1) : problem.scratch<T>(0);
    copy_finite(op, problem.input<T>(0), sizes.elements, copy);
    const auto solve = [&](auto... real_work) {
      return call<T>(Routine::Syevd, has_vectors ? 'V' : 'N',
                     triangle == linalg::Triangle::Upper ? 'U' : 'L', n, copy, n,
                     problem.outputs[0], problem.scratches[1], static_cast<int>(work), real_work...,
                     problem.scratches[3], static_cast<int>(integers));
    };
    check_converged(op,
                    is_complex<T> ? solve(problem.scratches[2], static_cast<int>(work)) : solve());
  };
  return run_batched({op,
                      {triangle == linalg::Triangle::Upper ? triu(a) : tril(a)},
                      outputs,
                      {{has_vectors ? 0 : sizes.elements, dtype},
                       {work, dtype},
                       {dtype == Dtype::Complex64 ? work : 0, Dtype::Float32},
                       {integers, Dtype::Int32}},
                      for_numbers(dtype, run)});
}

/// For a real matrix, LAPACK gives a conjugate pair of vectors as a real and an imaginary column.
template <typename T>
void join_pairs(const T* imaginary_values, const T* columns, std::int64_t n, Complex* vectors) {
  for (std::int64_t j = 0; j < n; ++j) {
    const T sign = imaginary_values[j] > 0 ? 1 : imaginary_values[j] < 0 ? -1 : 0;
    const T* real = columns + (sign < 0 ? j - 1 : j) * n;
    for (std::int64_t i = 0; i < n; ++i)
      vectors[j * n + i] = Complex(real[i], sign == 0 ? 0 : sign * real[n + i]);
  }
}

/// The values, and then any vectors.
std::vector<Array> general(std::string_view op, const Array& a, bool has_vectors) {
  const MatrixSizes sizes(op, a, Shapes::Square, Numbers::ComplexToo);
  const Dtype dtype = a.dtype();
  const int n = sizes.rows;
  const std::int64_t work = (2 * block_columns + 4) * (n + block_columns);
  std::vector<ArraySpec> outputs{{{n}, Dtype::Complex64}};
  if (has_vectors) outputs.push_back({{n, n}, Dtype::Complex64});
  const auto run = [=]<typename T>(const Problem& problem, std::type_identity<T>) {
    T* copy = problem.scratch<T>(0);
    T* parts = problem.scratch<T>(2);
    auto* values = problem.output<Complex>(0);
    const char job = has_vectors ? 'V' : 'N';
    copy_finite(op, problem.input<T>(0), sizes.elements, copy);
    if constexpr (is_complex<T>) {
      check_converged(op, call<T>(Routine::Geev, 'N', job, n, copy, n, values, copy, 1,
                                  has_vectors ? problem.output<T>(1) : copy, n,
                                  problem.scratches[1], static_cast<int>(work), parts));
    } else {
      check_converged(
          op, call<T>(Routine::Geev, 'N', job, n, copy, n, parts, parts + n, copy, 1,
                      problem.scratches[3], n, problem.scratches[1], static_cast<int>(work)));
      for (int i = 0; i < n; ++i) values[i] = Complex(parts[i], parts[n + i]);
      if (has_vectors) join_pairs(parts + n, problem.scratch<T>(3), n, problem.output<Complex>(1));
    }
  };
  const std::int64_t real_vectors = has_vectors && dtype != Dtype::Complex64 ? sizes.elements : 0;
  return run_batched(
      {op,
       {a},
       outputs,
       {{sizes.elements, dtype}, {work, dtype}, {2 * n, dtype}, {real_vectors, dtype}},
       for_numbers(dtype, run)});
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

Arrays with_singular_tangents(const Array& a, Arrays parts) {
  const auto tangents = [count = parts.size()](const Array& x, const Array& tangent,
                                               const Array& is_used) {
    const auto [u, values, vt] = linalg::svd(x);
    const Arrays all = svd_tangents(values, u, vt, tangent, is_used);
    return count == 1 ? Arrays{all[0]} : all;
  };
  return with_spectral_tangents(a, std::move(parts), tangents);
}

}  // namespace

linalg::Svd linalg::svd(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  const std::vector<Array> parts = with_singular_tangents(a, singular("svd", a, Vectors::Square));
  const auto basis = [&](const Array& part) {
    return a.size() == 0 ? full_like(part, identity(part.shape(-1))) : part;
  };
  return {basis(parts[1]), parts[0], basis(parts[2])};
}

Array linalg::svdvals(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  return with_singular_tangents(a, singular("svd", a, Vectors::None)).front();
}

Array linalg::pinv(const Array& a, StreamOrDevice stream) {
  const DeviceScope scope(stream);
  const std::vector<Array> parts = singular("pinv", a, Vectors::Thin);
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
  const std::vector<Array> parts = with_eigen_tangents(a, general("eig", a, true), {});
  return {parts[0], parts[1]};
}

Array linalg::eigvals(const Array& a, StreamOrDevice where) {
  const DeviceScope scope(where);
  return with_eigen_tangents(a, general("eigvals", a, false), {}).front();
}

std::pair<Array, Array> linalg::eigh(const Array& a, Triangle triangle, StreamOrDevice where) {
  const DeviceScope scope(where);
  const std::vector<Array> parts =
      with_eigen_tangents(a, hermitian("eigh", a, triangle, true), triangle);
  return {parts[0], parts[1]};
}

Array linalg::eigvalsh(const Array& a, Triangle triangle, StreamOrDevice where) {
  const DeviceScope scope(where);
  return with_eigen_tangents(a, hermitian("eigvalsh", a, triangle, false), triangle).front();
}

Array random::multivariate_normal(const Array& mean, const Array& covariance, const Shape& shape,
                                  const std::optional<Array>& key, StreamOrDevice where) {
  constexpr std::string_view op = "multivariate_normal";
  const DeviceScope scope(where);
  const Array spread = astype(covariance, Dtype::Float32);
  const MatrixSizes sizes(op, spread, Shapes::Square);
  if (mean.ndim() == 0 || mean.shape(-1) != sizes.rows)
    refuse(op, "the mean has shape {} and the covariance {}, whose last axes must match.",
           mean.shape(), covariance.shape());
  Shape drawn = shape;
  drawn.push_back(sizes.rows);
  drawn = common_shape(op, common_shape(op, drawn, mean.shape()),
                       Shape(spread.shape().begin(), spread.shape().end() - 1));
  // The symmetric root, which does not depend on the signs that LAPACK gives the bases.
  const std::vector<Array> parts = singular(op, spread, Vectors::Thin);
  const Array root = matmul(parts[1] * expand_dims(sqrt(parts[0]), -2), parts[2]);
  const Array noise = normal(drawn, Dtype::Float32, {}, {}, key);
  return astype(mean, Dtype::Float32) + squeeze(matmul(expand_dims(noise, -2), root), -2);
}

}  // namespace ferrule
