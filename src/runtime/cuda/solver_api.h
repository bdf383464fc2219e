// The parts of cuSOLVER and cuBLAS that ferrule's linear algebra uses, declared here so that the
// build needs no CUDA.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

/// Get it from `Loaded<SolverApi>`. Each function returns 0 on success. Matrices are column-major.
struct SolverApi {
  using Handle = void*;
  using Size = std::int64_t;
  /// For float and for double.
  template <typename Signature>
  using ForReals = std::array<Signature*, 2>;

  enum Type : int { Float32 = 0, Float64 = 1, Complex64 = 4, Complex128 = 5 };
  enum Fill : int { Lower };
  enum Operation : int { Plain, Transposed };
  enum Job : int { NoVectors, Vectors };
  static constexpr int solver_allocation_failed = 2;
  static constexpr int blas_allocation_failed = 3;

  SolverApi();

  int version = 0;  ///< 12004 for 12.0.4.
  std::string path;

  int (*cublasCreate)(Handle*);
  int (*cublasDestroy)(Handle);
  int (*cublasSetStream)(Handle, CUstream);
  int (*cublasSetWorkspace)(Handle, void*, std::size_t);
  ForReals<int(Handle, Operation, Operation, int m, int n, int k, const void* alpha, const void* a,
               int lda, long long a_step, const void* b, int ldb, long long b_step,
               const void* beta, void* c, int ldc, long long c_step, int count)>
      gemm;

  int (*cusolverDnCreate)(Handle*);
  int (*cusolverDnDestroy)(Handle);
  int (*cusolverDnSetStream)(Handle, CUstream);
  ForReals<int(Handle, Fill, int n, void* a, int lda, int* count)> potrf_size;
  ForReals<int(Handle, Fill, int n, void* a, int lda, void* work, int count, int* info)> potrf;
  ForReals<int(Handle, int m, int n, void* a, int lda, int* count)> getrf_size;
  ForReals<int(Handle, int m, int n, void* a, int lda, void* work, int* pivots, int* info)> getrf;
  ForReals<int(Handle, Operation, int n, int sides, const void* a, int lda, const int* pivots,
               void* b, int ldb, int* info)>
      getrs;
  ForReals<int(Handle, int m, int n, void* a, int lda, int* count)> geqrf_size;
  ForReals<int(Handle, int m, int n, void* a, int lda, void* scales, void* work, int count,
               int* info)>
      geqrf;
  ForReals<int(Handle, int m, int n, int k, const void* a, int lda, const void* scales, int* count)>
      orgqr_size;
  ForReals<int(Handle, int m, int n, int k, void* a, int lda, const void* scales, void* work,
               int count, int* info)>
      orgqr;

  // These take options, and working memory on the device and on the host.
  int (*syevd_size)(Handle, void* options, Job, Fill, Size n, Type, const void* a, Size lda, Type,
                    const void* values, Type, std::size_t*, std::size_t*);
  int (*syevd)(Handle, void* options, Job, Fill, Size n, Type, void* a, Size lda, Type,
               void* values, Type, void*, std::size_t, void*, std::size_t, int* info);
  int (*gesvdp_size)(Handle, void* options, Job, int is_thin, Size m, Size n, Type, const void* a,
                     Size lda, Type, const void* values, Type, const void* u, Size ldu, Type,
                     const void* v, Size ldv, Type, std::size_t*, std::size_t*);
  int (*gesvdp)(Handle, void* options, Job, int is_thin, Size m, Size n, Type, void* a, Size lda,
                Type, void* values, Type, void* u, Size ldu, Type, void* v, Size ldv, Type, void*,
                std::size_t, void*, std::size_t, int* info, double* perturbation);
  // For float, double and complex numbers. Their options are of another kind.
  std::array<int (*)(Handle, Job, int is_thin, int m, int n, const void* a, int lda,
                     const void* values, const void* u, int ldu, const void* v, int ldv, int* count,
                     void* options),
             3>
      gesvdj_size;
  std::array<int (*)(Handle, Job, int is_thin, int m, int n, void* a, int lda, void* values,
                     void* u, int ldu, void* v, int ldv, void* work, int count, int* info,
                     void* options),
             3>
      gesvdj;
  int (*cusolverDnCreateGesvdjInfo)(void**);
  int (*cusolverDnDestroyGesvdjInfo)(void*);
  // Null before CUDA 12.6.
  int (*geev_size)(Handle, void* options, Job left, Job right, Size n, Type, const void* a,
                   Size lda, Type, const void* values, Type, const void* vl, Size ldvl, Type,
                   const void* vr, Size ldvr, Type, std::size_t*, std::size_t*);
  int (*geev)(Handle, void* options, Job left, Job right, Size n, Type, void* a, Size lda, Type,
              void* values, Type, void* vl, Size ldvl, Type, void* vr, Size ldvr, Type, void*,
              std::size_t, void*, std::size_t, int* info);
  int (*cusolverDnCreateParams)(void**);
  int (*cusolverDnDestroyParams)(void*);
};

}  // namespace ferrule::detail::cuda
