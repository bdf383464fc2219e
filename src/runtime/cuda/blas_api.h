// The part of cuBLASLt that ferrule uses, declared here so that the build needs no CUDA.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

using cublasLtHandle_t = struct cublasLtContext*;
using cublasLtMatmulDesc_t = struct cublasLtMatmulDescOpaque*;
using cublasLtMatrixLayout_t = struct cublasLtMatrixLayoutOpaque*;
using cublasLtMatmulPreference_t = struct cublasLtMatmulPreferenceOpaque*;
using cublasLtMatmulAlgo_t = std::array<std::uint64_t, 8>;

enum class cudaDataType_t : int { Float32 = 0, Float64 = 1, Float16 = 2, BFloat16 = 14 };
enum class cublasComputeType_t : int { Float32 = 68, Float64 = 70 };
enum class cublasLtMatmulDescAttributes_t : int {
  TransposeA = 3,
  TransposeB = 4,
  Epilogue = 7,
  Bias = 8
};
enum class cublasLtMatrixLayoutAttribute_t : int { BatchCount = 5, BatchStride = 6 };
enum class cublasLtMatmulPreferenceAttributes_t : int {
  WorkspaceBytes = 1,
  ReductionSchemes = 3,
  AlignmentA = 5,
  AlignmentB = 6,
  AlignmentC = 7,
  AlignmentD = 8,
};

struct cublasLtMatmulHeuristicResult_t {
  cublasLtMatmulAlgo_t algorithm;
  std::size_t workspace_bytes;
  int status;
  float waves;
  std::array<int, 4> reserved;
};

/// Get it from `Loaded<BlasApi>`. Each function returns 0 on success.
struct BlasApi {
  static constexpr std::uint32_t bias_epilogue = 4;
  static constexpr int allocation_failed = 3;
  static constexpr int not_supported = 15;
  static constexpr std::uint32_t reduce_in_compute_type = 2;
  static constexpr std::uint32_t reduce_in_any_way = 7;

  BlasApi();

  std::size_t version = 0;  ///< 130100 for 13.1.0.
  std::string path;

  const char* (*cublasLtGetStatusName)(int);
  int (*cublasLtCreate)(cublasLtHandle_t*);
  int (*cublasLtDestroy)(cublasLtHandle_t);
  int (*cublasLtMatmulDescCreate)(cublasLtMatmulDesc_t*, cublasComputeType_t, cudaDataType_t);
  int (*cublasLtMatmulDescDestroy)(cublasLtMatmulDesc_t);
  int (*cublasLtMatmulDescSetAttribute)(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t,
                                        const void*, std::size_t);
  int (*cublasLtMatrixLayoutCreate)(cublasLtMatrixLayout_t*, cudaDataType_t, std::uint64_t,
                                    std::uint64_t, std::int64_t);
  int (*cublasLtMatrixLayoutDestroy)(cublasLtMatrixLayout_t);
  int (*cublasLtMatrixLayoutSetAttribute)(cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t,
                                          const void*, std::size_t);
  int (*cublasLtMatmulPreferenceCreate)(cublasLtMatmulPreference_t*);
  int (*cublasLtMatmulPreferenceDestroy)(cublasLtMatmulPreference_t);
  int (*cublasLtMatmulPreferenceSetAttribute)(cublasLtMatmulPreference_t,
                                              cublasLtMatmulPreferenceAttributes_t, const void*,
                                              std::size_t);
  int (*cublasLtMatmulAlgoGetHeuristic)(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                        cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                        cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                        cublasLtMatmulPreference_t, int wanted,
                                        cublasLtMatmulHeuristicResult_t* results, int* found);
  int (*cublasLtMatmul)(cublasLtHandle_t, cublasLtMatmulDesc_t, const void* alpha, const void* a,
                        cublasLtMatrixLayout_t, const void* b, cublasLtMatrixLayout_t,
                        const void* beta, const void* c, cublasLtMatrixLayout_t, void* d,
                        cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t*, void* workspace,
                        std::size_t workspace_bytes, CUstream);
};

}  // namespace ferrule::detail::cuda
