// The part of cuFFT that ferrule uses, declared here so that the build needs no CUDA.
#pragma once

#include <cstddef>
#include <string>

#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

enum class cufftType : int { Complex = 0x29, FromReal = 0x2a, ToReal = 0x2c };

/// Get it from `Loaded<FftApi>`. Each function returns 0 on success.
struct FftApi {
  using Size = long long;
  static constexpr int allocation_failed = 2;
  static constexpr int forward = -1;
  static constexpr int inverse = 1;

  FftApi();

  int version = 0;  ///< 12100 for 12.1.0.
  std::string path;

  int (*cufftCreate)(int*);
  int (*cufftDestroy)(int);
  int (*cufftSetAutoAllocation)(int, int);
  int (*cufftMakePlanMany64)(int, int rank, Size* lengths, Size* in_sizes, Size in_stride,
                             Size in_distance, Size* out_sizes, Size out_stride, Size out_distance,
                             cufftType, Size batch, std::size_t* workspace_bytes);
  int (*cufftSetStream)(int, CUstream);
  int (*cufftSetWorkArea)(int, void*);
  int (*cufftXtExec)(int, void* in, void* out, int direction);
};

}  // namespace ferrule::detail::cuda
