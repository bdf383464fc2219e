// The part of cuDNN 9 that ferrule uses, declared here so that the build needs no CUDA.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

/// Get it from `Loaded<DnnApi>`. Each function returns 0 on success.
struct DnnApi {
  using Handle = struct OpaqueDnn*;
  using Tensor = struct OpaqueTensor*;
  using Filter = struct OpaqueFilter*;
  using Convolution = struct OpaqueConvolution*;
  using Descriptor = void*;

  enum class DataType : int {
    Float32 = 0,
    Float64 = 1,
    Float16 = 2,
    Int32 = 4,
    BFloat16 = 9,
    Boolean = 11
  };
  enum class Math : int { TensorCores = 1, FullPrecision = 3 };
  static constexpr int channels_last = 1;
  static constexpr int cross_correlation = 1;
  static constexpr int device_allocation_failed = 4004;
  /// Those from here on go through other bases (Fourier's, Winograd's), which costs digits.
  static constexpr int first_indirect_algorithm = 4;

  struct Choice {
    int algorithm;
    int status;
    float time;
    std::size_t workspace_bytes;
    int determinism;
    Math math;
    std::array<int, 3> reserved;
  };

  DnnApi();

  std::size_t version = 0;  ///< 91900 for 9.19.0.
  std::string path;

  const char* (*status_name)(int);
  int (*create)(Handle*);
  int (*destroy)(Handle);
  int (*set_stream)(Handle, Stream);
  int (*tensor_create)(Tensor*);
  int (*tensor_destroy)(Tensor);
  int (*tensor_set)(Tensor, int format, DataType, int rank, const int* sizes);
  int (*filter_create)(Filter*);
  int (*filter_destroy)(Filter);
  int (*filter_set)(Filter, DataType, int format, int rank, const int* sizes);
  int (*convolution_create)(Convolution*);
  int (*convolution_destroy)(Convolution);
  int (*convolution_set)(Convolution, int rank, const int* padding, const int* strides,
                         const int* dilations, int mode, DataType);
  int (*convolution_set_groups)(Convolution, int);
  int (*convolution_set_math)(Convolution, Math);
  int (*choices)(Handle, Tensor x, Filter, Convolution, Tensor y, int wanted, int* found, Choice*);
  int (*workspace)(Handle, Tensor x, Filter, Convolution, Tensor y, int algorithm, std::size_t*);
  int (*convolve)(Handle, const void* alpha, Tensor, const void* x, Filter, const void* w,
                  Convolution, int algorithm, void* workspace, std::size_t workspace_bytes,
                  const void* beta, Tensor, void* y);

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
