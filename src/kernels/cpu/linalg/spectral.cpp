// Singular values and eigenvalues by LAPACK.
#include <fmt/format.h>

#include "ferrule/error.h"
#include "kernels/cpu/linalg/lapack.h"
#include "kernels/cpu/linalg/problems.h"

namespace ferrule::detail::cpu {
namespace {

using lapack::call;
using lapack::Complex;
using lapack::Routine;
using shader::Fault;

template <typename T>
constexpr bool is_complex = std::is_same_v<T, Complex>;
template <typename T>
using Real = decltype(std::real(T()));

/// The areas of working memory.
enum Area : std::uint8_t { Copy, Work, Reals, Integers, Values };

/// The counts of LAPACK's three arrays of working memory.
struct WorkSizes {
  explicit WorkSizes(const LinalgShape& shape) {
    const std::int64_t least = shape.least();
    const std::int64_t most = shape.most();
    const std::int64_t square = shape.has_vectors() ? least * least : 0;
    if (shape.is_svd()) {
      work = 4 * square + 10 * least + most +
             block_columns * (least + (shape.routine == LinalgRoutine::Svd ? most : least));
      reals = least * (shape.has_vectors() ? std::max(5 * least + 7, 2 * (most + least) + 1) : 7);
      integers = 8 * least;
    } else if (shape.is_hermitian()) {
      reals = work = 2 * square + (block_columns + 6) * least + 1;
      integers = 5 * least + 3;
    } else {
      work = (2 * block_columns + 4) * (least + block_columns);
      reals = 2 * least + (shape.dtype == Dtype::Complex64 ? 0 : square);
    }
    if (shape.dtype != Dtype::Complex64 && !shape.is_general_eig()) reals = 0;
  }

  std::int64_t work = 0;
  std::int64_t reals = 0;
  std::int64_t integers = 0;
};

/// LAPACK may loop for ever on NaN, or end the process.
template <typename T>
bool copy_finite(const HostProblem& problem, T* to) {
  const shader::Matrix<T*> copy{to, 1, problem.rows};
  copy_to_columns(copy, problem.matrix<T>(), problem.rows, problem.columns);
  for (int j = 0; j < problem.columns; ++j) {
    const T* column = &copy(0, j);
    if (!std::all_of(
            column + (problem.shape.is_hermitian() ? j : 0), column + problem.rows,
            [](T x) { return std::isfinite(std::real(x)) && std::isfinite(std::imag(x)); }))
      return false;
  }
  return true;
}

/// Real values go to the result in its dtype.
template <typename T>
Fault finish(const HostProblem& problem, int info) {
  std::copy_n(problem.scratch<Real<T>>(Values), problem.shape.least(), problem.result<T>());
  return info == 0 ? Fault::None : Fault::NoConvergence;
}

template <typename T>
Fault singular(const HostProblem& problem) {
  const LinalgShape& shape = problem.shape;
  const bool is_square = shape.routine == LinalgRoutine::Svd;
  const auto least = static_cast<int>(shape.least());
  T* const copy = problem.scratch<T>(Copy);
  T* const u = shape.has_vectors() ? problem.result<T>() + least : copy;
  T* const vt = shape.has_vectors() ? u + shape.rows * (is_square ? shape.rows : least) : copy;
  if (!copy_finite(problem, copy)) return Fault::NotFinite;
  const auto solve = [&](auto... last) {
    return call<T>(Routine::Gesdd,
                   is_square             ? 'A'
                   : shape.has_vectors() ? 'S'
                                         : 'N',
                   problem.rows, problem.columns, copy, problem.rows, problem.scratches[Values], u,
                   problem.rows, vt, is_square ? problem.columns : least, problem.scratches[Work],
                   static_cast<int>(WorkSizes(shape).work), last...);
  };
  return finish<T>(problem, is_complex<T>
                                ? solve(problem.scratches[Reals], problem.scratches[Integers])
                                : solve(problem.scratches[Integers]));
}

template <typename T>
Fault hermitian(const HostProblem& problem) {
  const int n = problem.rows;
  const bool has_vectors = problem.shape.has_vectors();
  const WorkSizes sizes(problem.shape);
  T* const copy = has_vectors ? problem.result<T>() + n : problem.scratch<T>(Copy);
  if (!copy_finite(problem, copy)) return Fault::NotFinite;
  const auto solve = [&](auto... reals) {
    return call<T>(Routine::Syevd, has_vectors ? 'V' : 'N', 'L', n, copy, n,
                   problem.scratches[Values], problem.scratches[Work], static_cast<int>(sizes.work),
                   reals..., problem.scratches[Integers], static_cast<int>(sizes.integers));
  };
  return finish<T>(problem, is_complex<T>
                                ? solve(problem.scratches[Reals], static_cast<int>(sizes.reals))
                                : solve());
}

template <typename T>
Fault general(const HostProblem& problem) {
  const int n = problem.rows;
  const bool has_vectors = problem.shape.has_vectors();
  const char job = has_vectors ? 'V' : 'N';
  const auto work = static_cast<int>(WorkSizes(problem.shape).work);
  T* const copy = problem.scratch<T>(Copy);
  auto* const reals = problem.scratch<Real<T>>(Reals);
  auto* const values = problem.result<Complex>();
  if (!copy_finite(problem, copy)) return Fault::NotFinite;
  int info = 0;
  if constexpr (is_complex<T>) {
    info = call<T>(Routine::Geev, 'N', job, n, copy, n, values, copy, 1,
                   has_vectors ? values + n : copy, n, problem.scratches[Work], work, reals);
  } else {
    const shader::Matrix<T*> parts{reals, 1, n};
    info = call<T>(Routine::Geev, 'N', job, n, copy, n, &parts(0, 0), &parts(0, 1), copy, 1,
                   parts.from(0, 2).data, n, problem.scratches[Work], work);
    for (int j = 0; j < n && info == 0; ++j) {
      values[j] = Complex(parts(j, 0), parts(j, 1));
      for (int i = 0; i < n && has_vectors; ++i) {
        const auto [real, imaginary] = eigenvector_element(parts.from(0, 2), parts(j, 1), i, j);
        values[std::int64_t{n} * (j + 1) + i] = Complex(real, imaginary);
      }
    }
  }
  return info == 0 ? Fault::None : Fault::NoConvergence;
}

template <typename T>
Method method_for(const LinalgShape& shape) {
  constexpr std::int64_t item = sizeof(T);
  constexpr std::int64_t real = sizeof(Real<T>);
  const WorkSizes sizes(shape);
  if (std::max(sizes.work, sizes.reals) > INT32_MAX) {
    throw SizeOverflow(fmt::format("a matrix of {} by {} is too large for LAPACK's 32 bits.",
                                   shape.rows, shape.columns));
  }
  return {shape.is_svd()         ? singular<T>
          : shape.is_hermitian() ? hermitian<T>
                                 : general<T>,
          {shape.routine == LinalgRoutine::Eigh ? 0 : shape.rows * shape.columns * item,
           sizes.work * item, sizes.reals * real, sizes.integers * 4, shape.least() * real}};
}

}  // namespace

Method spectral_method(const LinalgShape& shape) {
  lapack::variants_of({});
  if (shape.dtype == Dtype::Complex64) return method_for<Complex>(shape);
  return shape.dtype == Dtype::Float64 ? method_for<double>(shape) : method_for<float>(shape);
}

}  // namespace ferrule::detail::cpu
