// A node that runs a routine of the host on each matrix of a batch.
#pragma once

#include <algorithm>
#include <complex>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "ferrule/custom_op.h"
#include "linalg/lapack.h"

namespace ferrule::detail {

/// One problem of the batch. Matrices are dense and column-major.
struct Problem {
  SmallVector<const void*, 2> inputs;
  SmallVector<void*, 3> outputs;
  SmallVector<void*, 6> scratches;

  template <typename T>
  [[nodiscard]] const T* input(std::size_t index) const {
    return static_cast<const T*>(inputs[index]);
  }
  template <typename T>
  [[nodiscard]] T* output(std::size_t index) const {
    return static_cast<T*>(outputs[index]);
  }
  template <typename T>
  [[nodiscard]] T* scratch(std::size_t index) const {
    return static_cast<T*>(scratches[index]);
  }
};

struct Scratch {
  std::int64_t count;
  Dtype dtype;
};

struct BatchedRoutine {
  std::string_view name;           ///< Static text.
  std::vector<Array> inputs;       ///< Matrices, with the same leading axes.
  std::vector<ArraySpec> outputs;  ///< Of one problem: matrices or vectors.
  std::vector<Scratch> scratches;
  std::function<void(const Problem&)> run;
};

/// If an input is empty, the outputs are zeros.
std::vector<Array> run_batched(BatchedRoutine routine);

enum class Shapes : std::uint8_t { Any, Square };
enum class Numbers : std::uint8_t { Real, ComplexToo };

/// The sizes of the matrices of an array that has been checked.
struct MatrixSizes {
  MatrixSizes(std::string_view op, const Array& a, Shapes shapes, Numbers numbers = Numbers::Real);

  int rows = 0;
  int columns = 0;
  int least = 0;
  std::int64_t elements = 0;
};

/// Throws Error.
[[noreturn]] void fail_on_values(std::string_view op, std::string_view cause);

/// Calls `run(problem, std::type_identity<T>{})` with float or double.
template <typename Run>
std::function<void(const Problem&)> for_reals(Dtype dtype, Run run) {
  return [=](const Problem& problem) {
    dtype == Dtype::Float64 ? run(problem, std::type_identity<double>{})
                            : run(problem, std::type_identity<float>{});
  };
}

/// The same, or with complex numbers.
template <typename Run>
std::function<void(const Problem&)> for_numbers(Dtype dtype, Run run) {
  if (dtype != Dtype::Complex64) return for_reals(dtype, run);
  return [=](const Problem& problem) { run(problem, std::type_identity<lapack::Complex>{}); };
}

/// LAPACK's working memory gets room for blocks of this many columns, beyond its documented least.
inline constexpr std::int64_t block_columns = 64;

}  // namespace ferrule::detail
