// ferrule's declarations of cuSOLVER and cuBLAS agree with NVIDIA's headers, where those are
// installed.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>

#include "gpu/passing.h"
#include "runtime/cuda/solver_api.h"

#if __has_include(<cusolverDn.h>) && __has_include(<cublas_api.h>)
#include <cusolverDn.h>

#undef cublasCreate
#undef cublasDestroy
#undef cublasSetStream
#undef cublasSetWorkspace

namespace ferrule::detail::cuda {

// A macro, so that NVIDIA's function is named and not linked to.
#define ALIKE(ours, theirs) \
  CHECK(std::ranges::equal(passings(decltype(SolverApi::ours){}), passings(decltype(&::theirs){})))

TEST_CASE("cuda: cuSOLVER's and cuBLAS's constants are NVIDIA's") {
  const std::array<std::array<int, 2>, 11> pairs{{
      {SolverApi::Float32, CUDA_R_32F},
      {SolverApi::Float64, CUDA_R_64F},
      {SolverApi::Complex64, CUDA_C_32F},
      {SolverApi::Complex128, CUDA_C_64F},
      {SolverApi::Lower, CUBLAS_FILL_MODE_LOWER},
      {SolverApi::Plain, CUBLAS_OP_N},
      {SolverApi::Transposed, CUBLAS_OP_T},
      {SolverApi::NoVectors, CUSOLVER_EIG_MODE_NOVECTOR},
      {SolverApi::Vectors, CUSOLVER_EIG_MODE_VECTOR},
      {SolverApi::solver_allocation_failed, CUSOLVER_STATUS_ALLOC_FAILED},
      {SolverApi::blas_allocation_failed, CUBLAS_STATUS_ALLOC_FAILED},
  }};
  for (const auto& pair : pairs) CHECK(pair[0] == pair[1]);
}

TEST_CASE("cuda: cuSOLVER's and cuBLAS's functions take what NVIDIA's do") {
  ALIKE(cublasCreate, cublasCreate_v2);
  ALIKE(cublasDestroy, cublasDestroy_v2);
  ALIKE(cublasSetStream, cublasSetStream_v2);
  ALIKE(cublasSetWorkspace, cublasSetWorkspace_v2);
  ALIKE(gemm, cublasSgemmStridedBatched);
  ALIKE(cusolverDnCreate, cusolverDnCreate);
  ALIKE(cusolverDnDestroy, cusolverDnDestroy);
  ALIKE(cusolverDnSetStream, cusolverDnSetStream);
  ALIKE(cusolverDnCreateParams, cusolverDnCreateParams);
  ALIKE(cusolverDnDestroyParams, cusolverDnDestroyParams);
  ALIKE(cusolverDnCreateGesvdjInfo, cusolverDnCreateGesvdjInfo);
  ALIKE(cusolverDnDestroyGesvdjInfo, cusolverDnDestroyGesvdjInfo);
  ALIKE(potrf_size, cusolverDnSpotrf_bufferSize);
  ALIKE(potrf, cusolverDnSpotrf);
  ALIKE(getrf_size, cusolverDnSgetrf_bufferSize);
  ALIKE(getrf, cusolverDnSgetrf);
  ALIKE(getrs, cusolverDnSgetrs);
  ALIKE(geqrf_size, cusolverDnSgeqrf_bufferSize);
  ALIKE(geqrf, cusolverDnSgeqrf);
  ALIKE(orgqr_size, cusolverDnSorgqr_bufferSize);
  ALIKE(orgqr, cusolverDnSorgqr);
  ALIKE(syevd_size, cusolverDnXsyevd_bufferSize);
  ALIKE(syevd, cusolverDnXsyevd);
  ALIKE(gesvdp_size, cusolverDnXgesvdp_bufferSize);
  ALIKE(gesvdp, cusolverDnXgesvdp);
  ALIKE(gesvdj_size, cusolverDnCgesvdj_bufferSize);
  ALIKE(gesvdj, cusolverDnCgesvdj);
#if CUSOLVER_VERSION >= 11701
  ALIKE(geev_size, cusolverDnXgeev_bufferSize);
  ALIKE(geev, cusolverDnXgeev);
#endif
}

}  // namespace ferrule::detail::cuda
#else
TEST_CASE("cuda: cuSOLVER's declarations are NVIDIA's" * doctest::skip()) {}
#endif
