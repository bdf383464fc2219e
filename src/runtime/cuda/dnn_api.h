// The part of cuDNN 9 that ferrule uses, declared here so that the build needs no CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

/// Get it from `Loaded<DnnApi>`. Each function returns 0 on success.
struct DnnApi {
  using Handle = struct OpaqueDnn*;
  using Descriptor = void*;

  enum class DataType : int {
    Float32 = 0,
    Float64 = 1,
    Float16 = 2,
    Int32 = 4,
    BFloat16 = 9,
    Boolean = 11
  };
  static constexpr int device_allocation_failed = 4004;

  DnnApi();

  std::size_t version = 0;  ///< 91900 for 9.19.0.
  std::string path;

  const char* (*status_name)(int);
  int (*create)(Handle*);
  int (*destroy)(Handle);
  int (*set_stream)(Handle, Stream);
  void (*last_error)(char* message, std::size_t size);
  int (*descriptor_create)(int kind, Descriptor*);
  int (*descriptor_destroy)(Descriptor);
  int (*descriptor_set)(Descriptor, int attribute, int type, std::int64_t count,
                        const void* values);
  int (*descriptor_get)(Descriptor, int attribute, int type, std::int64_t room, std::int64_t* count,
                        void* values);
  int (*descriptor_finalize)(Descriptor);
  int (*execute)(Handle, Descriptor plan, Descriptor pointers);
};

}  // namespace ferrule::detail::cuda
