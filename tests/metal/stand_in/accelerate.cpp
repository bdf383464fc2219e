// Accelerate's matrix products, with the checks that CBLAS makes of their arguments.

#include "state.h"

namespace stand_in {
namespace {

constexpr int row_major = 101;
constexpr int as_it_is = 111;
constexpr int transposed = 112;

template <typename T>
void gemm(int order, int a_form, int b_form, long m, long n, long k, T alpha, const T* a,
          long a_stride, const T* b, long b_stride, T beta, T* c, long c_stride) {
  require(order == row_major && beta == 0,
          "the stand-in has only row-major products that overwrite");
  for (const int form : {a_form, b_form})
    require(form == as_it_is || form == transposed, "a matrix has an unknown form");
  require(a_stride >= (a_form == as_it_is ? k : m) && b_stride >= (b_form == as_it_is ? n : k) &&
              c_stride >= n,
          "a leading stride is shorter than its matrix's lines");
  count("accelerated products");
  for (long row = 0; row < m; ++row) {
    for (long column = 0; column < n; ++column) {
      double sum = 0;
      for (long i = 0; i < k; ++i) {
        sum +=
            static_cast<double>(a[a_form == as_it_is ? row * a_stride + i : i * a_stride + row]) *
            b[b_form == as_it_is ? i * b_stride + column : column * b_stride + i];
      }
      c[row * c_stride + column] = alpha * sum;
    }
  }
}

}  // namespace

extern "C" void cblas_sgemm(int order, int a_form, int b_form, int m, int n, int k, float alpha,
                            const float* a, int a_stride, const float* b, int b_stride, float beta,
                            float* c, int c_stride) {
  gemm(order, a_form, b_form, m, n, k, alpha, a, a_stride, b, b_stride, beta, c, c_stride);
}

extern "C" void cblas_dgemm(int order, int a_form, int b_form, int m, int n, int k, double alpha,
                            const double* a, int a_stride, const double* b, int b_stride,
                            double beta, double* c, int c_stride) {
  gemm(order, a_form, b_form, m, n, k, alpha, a, a_stride, b, b_stride, beta, c, c_stride);
}

}  // namespace stand_in
