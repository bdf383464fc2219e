// One shape of GEMM, made ready for cuBLASLt.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "ferrule/dtype.h"
#include "kernels/gpu/gemm/backend.h"
#include "runtime/cuda/blas_api.h"

namespace ferrule::detail::cuda {

/// A row-major matrix, or with `transposed` a column-major one.
struct BlasMatrix {
  Dtype dtype = Dtype::Float32;
  bool transposed = false;
  std::int64_t leading_stride = 0;
  std::int64_t batch_stride = 0;
  std::uint32_t alignment_bytes = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const BlasMatrix&, const BlasMatrix&) = default;
};

/// out[batch, m, n] = a[batch, m, k] @ b[batch, k, n].
struct BlasProblem {
  Dtype dtype = Dtype::Float32;
  std::int32_t batch = 1;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  BlasMatrix a;
  BlasMatrix b;
  BlasMatrix out;
  Addend::Form addend = Addend::Form::None;  ///< It is aligned as `out` is, and to 16.

  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the comparison with 0 for a pointer's.
  friend auto operator<=>(const BlasProblem&, const BlasProblem&) = default;
};

using BlasHandle = std::shared_ptr<std::remove_pointer_t<cublasLtHandle_t>>;

/// With the context current. Throws OutOfMemory or BackendError, as does the plan.
BlasHandle make_blas_handle(CUcontext context);

class BlasPlan {
 public:
  /// With the context current.
  BlasPlan(BlasHandle handle, const BlasProblem& problem);

  /// Whether the library has an algorithm for the problem. If not, it cannot be run.
  [[nodiscard]] bool is_supported() const { return supported_; }
  [[nodiscard]] std::size_t workspace_bytes() const { return choice_.workspace_bytes; }

  /// One call at a time.
  void run(const void* a, const void* b, const void* addend, void* out, void* workspace,
           CUstream stream) const;

 private:
  template <typename Pointer>
  using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, int (*)(Pointer)>;

  static Owned<cublasLtMatmulDesc_t> describe_matmul(const BlasProblem& problem);
  static Owned<cublasLtMatrixLayout_t> describe_matrix(const BlasProblem& problem,
                                                       const BlasMatrix& matrix, std::int64_t rows,
                                                       std::int64_t columns);
  void choose_algorithm(const BlasProblem& problem);

  BlasHandle handle_;
  Dtype dtype_;
  Addend::Form addend_;
  Owned<cublasLtMatmulDesc_t> matmul_;
  Owned<cublasLtMatrixLayout_t> a_;
  Owned<cublasLtMatrixLayout_t> b_;
  Owned<cublasLtMatrixLayout_t> out_;
  cublasLtMatmulHeuristicResult_t choice_{};
  bool supported_ = false;
};

}  // namespace ferrule::detail::cuda
