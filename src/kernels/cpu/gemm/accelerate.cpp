// Large float32 and float64 GEMMs by Apple's Accelerate, the only way to its matrix units.
#include <dlfcn.h>

#include <algorithm>
#include <limits>

#include "kernels/cpu/gemm/matmul.h"

namespace ferrule::detail::cpu {
namespace {

// CBLAS's own numbers.
constexpr int row_major = 101;
constexpr int as_it_is = 111;
constexpr int transposed = 112;

template <typename T>
using Cblas = void (*)(int, int, int, int, int, int, T, const T*, int, const T*, int, T, T*, int);

template <typename T>
Cblas<T> find_gemm() {
  static const auto found = [] {
    void* library = dlopen("/System/Library/Frameworks/Accelerate.framework/Accelerate",
                           RTLD_LAZY | RTLD_LOCAL);
    const char* name = sizeof(T) == 4 ? "cblas_sgemm" : "cblas_dgemm";
    return reinterpret_cast<Cblas<T>>(library == nullptr ? nullptr : dlsym(library, name));
  }();
  return found;
}

int form_of(TileStrides strides, std::int64_t columns) {
  return strides.column == 1 && strides.row >= columns ? as_it_is : transposed;
}

template <typename T>
void multiply(const Matmul& matmul, const MatmulBlock& block) {
  const int a = form_of(matmul.a, block.k);
  const int b = form_of(matmul.b, block.n);
  const auto n = static_cast<int>(block.n);
  find_gemm<T>()(row_major, a, b, static_cast<int>(block.m), n, static_cast<int>(block.k), 1,
                 reinterpret_cast<const T*>(block.a),
                 static_cast<int>(a == as_it_is ? matmul.a.row : matmul.a.column),
                 reinterpret_cast<const T*>(block.b),
                 static_cast<int>(b == as_it_is ? matmul.b.row : matmul.b.column), 0,
                 reinterpret_cast<T*>(block.out), n);
}

}  // namespace

bool suits_accelerate(const Matmul& p) {
  // Thinner matmuls are bound by memory, where the pool's kernels do as well.
  constexpr std::int64_t thinnest = 16;
  const bool is_present = (p.dtype == Dtype::Float32 && find_gemm<float>() != nullptr) ||
                          (p.dtype == Dtype::Float64 && find_gemm<double>() != nullptr);
  return is_present && std::min({p.m, p.n, p.k}) >= thinnest &&
         std::max({p.m, p.n, p.k, p.a.row, p.a.column, p.b.row, p.b.column}) <=
             std::numeric_limits<int>::max();
}

void accelerate_gemm(const Matmul& matmul, const MatmulBlock& block) {
  matmul.dtype == Dtype::Float32 ? multiply<float>(matmul, block) : multiply<double>(matmul, block);
}

}  // namespace ferrule::detail::cpu
