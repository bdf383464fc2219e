// The part of cuDNN 9 that ferrule uses, declared here so that the build needs no CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

using cudnnHandle_t = struct cudnnContext*;
using cudnnBackendDescriptor_t = void*;

enum class cudnnDataType_t : int {
  Float32 = 0,
  Float64 = 1,
  Float16 = 2,
  Int32 = 4,
  BFloat16 = 9,
  Boolean = 11
};

/// Get it from `Loaded<DnnApi>`. Each function returns 0 on success.
struct DnnApi {
  static constexpr int device_allocation_failed = 4004;

  DnnApi();

  std::size_t version = 0;  ///< 91900 for 9.19.0.
  std::string path;

  const char* (*cudnnGetErrorString)(int);
  int (*cudnnCreate)(cudnnHandle_t*);
  int (*cudnnDestroy)(cudnnHandle_t);
  int (*cudnnSetStream)(cudnnHandle_t, CUstream);
  void (*cudnnGetLastErrorString)(char* message, std::size_t size);
  int (*cudnnBackendCreateDescriptor)(int kind, cudnnBackendDescriptor_t*);
  int (*cudnnBackendDestroyDescriptor)(cudnnBackendDescriptor_t);
  int (*cudnnBackendSetAttribute)(cudnnBackendDescriptor_t, int attribute, int type,
                                  std::int64_t count, const void* values);
  int (*cudnnBackendGetAttribute)(cudnnBackendDescriptor_t, int attribute, int type,
                                  std::int64_t room, std::int64_t* count, void* values);
  int (*cudnnBackendFinalize)(cudnnBackendDescriptor_t);
  int (*cudnnBackendExecute)(cudnnHandle_t, cudnnBackendDescriptor_t plan,
                             cudnnBackendDescriptor_t pointers);
};

}  // namespace ferrule::detail::cuda
