// The part of NCCL that ferrule uses, declared here so that the build needs no CUDA.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "ferrule/dtype.h"
#include "runtime/cuda/driver_api.h"

namespace ferrule::detail {

/// Get it from `Loaded<NcclApi>`. Each function returns 0 on success.
struct NcclApi {
  using Handle = struct OpaqueCommunicator*;
  struct Id {
    std::array<char, 128> bytes;
  };
  static constexpr int in_progress = 7;

  NcclApi();

  int version = 0;  ///< 22809 for 2.28.9.
  std::string path;

  const char* (*error_string)(int);
  const char* (*last_error)(Handle);
  int (*new_id)(Id*);
  int (*join)(Handle*, int size, Id, int rank);
  int (*split)(Handle, int color, int key, Handle*, void* configuration);
  int (*destroy)(Handle);
  int (*rank)(Handle, int*);
  int (*size)(Handle, int*);
  int (*async_error)(Handle, int*);
  int (*all_reduce)(const void*, void*, std::size_t, int type, int op, Handle, cuda::CUstream);
  int (*reduce_scatter)(const void*, void*, std::size_t, int type, int op, Handle, cuda::CUstream);
  int (*all_gather)(const void*, void*, std::size_t, int type, Handle, cuda::CUstream);
  int (*send)(const void*, std::size_t, int type, int peer, Handle, cuda::CUstream);
  int (*receive)(void*, std::size_t, int type, int peer, Handle, cuda::CUstream);
};

/// In the order of ncclDataType_t. ReduceOp has that of ncclRedOp_t.
inline constexpr std::array nccl_types{
    Dtype::Int8,   Dtype::UInt8,   Dtype::Int32,   Dtype::UInt32,  Dtype::Int64,
    Dtype::UInt64, Dtype::Float16, Dtype::Float32, Dtype::Float64, Dtype::BFloat16};

}  // namespace ferrule::detail
