#include "kernels/cpu/gemm/accelerate.h"

#include <dlfcn.h>

#include <algorithm>
#include <limits>

#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

// CBLAS's own numbers.
constexpr int row_major = 101;
constexpr int as_it_is = 111;
constexpr int transposed = 112;

template <typename T>
using Gemm = void (*)(int, int, int, int, int, int, T, const T*, int, const T*, int, T, T*, int);

template <typename T>
Gemm<T> find_gemm() {
  static const auto found = [] {
    void* library = dlopen("/System/Library/Frameworks/Accelerate.framework/Accelerate",
                           RTLD_LAZY | RTLD_LOCAL);
    const char* name = sizeof(T) == 4 ? "cblas_sgemm" : "cblas_dgemm";
    return reinterpret_cast<Gemm<T>>(library == nullptr ? nullptr : dlsym(library, name));
  }();
  return found;
}

struct Matrix {
  int form;
  int leading_stride;
};

Matrix describe(const MatrixOperand& matrix, std::int64_t columns) {
  const bool by_rows = matrix.column_stride == 1 && matrix.row_stride >= columns;
  return {by_rows ? as_it_is : transposed,
          static_cast<int>(by_rows ? matrix.row_stride : matrix.column_stride)};
}

struct Plan {
  int m;
  int n;
  int k;
  Matrix a;
  Matrix b;
  std::int64_t batch_count;
  Domain<2> batch;
};

/// Accelerate has threads of its own, so the pool stays idle.
template <typename T>
void multiply(const Launch& launch) {
  const auto& plan = launch.value<Plan>(3);
  for (std::int64_t item = 0; item < plan.batch_count; ++item) {
    const auto offsets = plan.batch.offsets(item);
    find_gemm<T>()(row_major, plan.a.form, plan.b.form, plan.m, plan.n, plan.k, 1,
                   launch.pointer<const T>(0) + offsets[0], plan.a.leading_stride,
                   launch.pointer<const T>(1) + offsets[1], plan.b.leading_stride, 0,
                   launch.pointer<T>(2) + item * plan.m * plan.n, plan.n);
  }
}

bool suits_accelerate(const MatmulLaunch& launch) {
  // Thinner matmuls are bound by memory, where the pool's kernels do as well.
  constexpr std::int64_t thinnest = 16;
  const bool is_present = (launch.dtype == Dtype::Float32 && find_gemm<float>() != nullptr) ||
                          (launch.dtype == Dtype::Float64 && find_gemm<double>() != nullptr);
  return is_present && std::min({launch.m, launch.n, launch.k}) >= thinnest &&
         std::max({launch.m, launch.n, launch.k, launch.a.row_stride, launch.a.column_stride,
                   launch.b.row_stride, launch.b.column_stride}) <= std::numeric_limits<int>::max();
}

}  // namespace

bool encode_accelerated_matmul(Encoder& encoder, const MatmulLaunch& launch, Work work) {
  if (!suits_accelerate(launch)) return false;
  static const auto& singles = *new PipelinesByDtype("matmul_accelerate", &multiply<float>);
  static const auto& doubles = *new PipelinesByDtype("matmul_accelerate", &multiply<double>);
  Plan plan{static_cast<int>(launch.m),
            static_cast<int>(launch.n),
            static_cast<int>(launch.k),
            describe(launch.a, launch.k),
            describe(launch.b, launch.n),
            element_count(launch.batch),
            {}};
  for (std::size_t axis = 0; axis < launch.batch.size(); ++axis) {
    plan.batch.add_axis(launch.batch[axis],
                        {launch.a.batch_strides[axis], launch.b.batch_strides[axis]});
  }
  encoder.commands().dispatch(
      (launch.dtype == Dtype::Float32 ? singles : doubles)[launch.dtype], {}, {},
      {launch.a.data.read(), launch.b.data.read(), launch.out.write(), plan.batch.trimmed(plan)},
      work);
  return true;
}

}  // namespace ferrule::detail::cpu
