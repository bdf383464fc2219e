// What kernels that were written for MLX's `cuda_kernel` expect to find, with no header of the
// toolkit.
#pragma once

#include "ferrule/gpu/vector.h"

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uint = unsigned;
using float32_t = float;
using float64_t = double;
using complex64_t = ferrule::shader::Complex64;

/// Arithmetic on it is done in float.
template <typename Bits>
struct NarrowFloat {
  Bits bits;

  NarrowFloat() = default;
  __device__ NarrowFloat(float value) : bits(ferrule::shader::narrow<Bits>(value)) {}
  __device__ operator float() const { return ferrule::shader::widen(bits); }
  __device__ NarrowFloat& operator+=(float other) { return *this = *this + other; }
  __device__ NarrowFloat& operator-=(float other) { return *this = *this - other; }
  __device__ NarrowFloat& operator*=(float other) { return *this = *this * other; }
  __device__ NarrowFloat& operator/=(float other) { return *this = *this / other; }
};
using float16_t = NarrowFloat<ferrule::shader::Float16>;
using bfloat16_t = NarrowFloat<ferrule::shader::BFloat16>;
using __half = float16_t;
using __nv_bfloat16 = bfloat16_t;

FERRULE_FUNCTION float __half2float(__half x) { return x; }
FERRULE_FUNCTION __half __float2half(float x) { return x; }
FERRULE_FUNCTION float __bfloat162float(__nv_bfloat16 x) { return x; }
FERRULE_FUNCTION __nv_bfloat16 __float2bfloat16(float x) { return x; }

/// A number for each axis of an array.
template <typename T>
struct Axes {
  T values[32];

  __device__ const T* data() const { return values; }
  __device__ T operator[](int axis) const { return values[axis]; }
};

/// The offset of the element that comes `index`-th in row-major order.
FERRULE_FUNCTION int64_t elem_to_loc(int64_t index, const int* shape, const int64_t* strides,
                                     int rank) {
  int64_t offset = 0;
  for (int axis = rank; axis-- > 0; index /= shape[axis])
    offset += index % shape[axis] * strides[axis];
  return offset;
}

namespace cooperative_groups {

struct thread_block {
  static __device__ dim3 thread_index() { return threadIdx; }
  static __device__ dim3 group_index() { return blockIdx; }
  static __device__ dim3 dim_threads() { return blockDim; }
  static __device__ unsigned num_threads() { return blockDim.x * blockDim.y * blockDim.z; }
  static __device__ unsigned size() { return num_threads(); }
  static __device__ unsigned thread_rank() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }
  static __device__ void sync() { __syncthreads(); }
};

struct grid_group {
  static __device__ dim3 block_index() { return blockIdx; }
  static __device__ dim3 dim_blocks() { return gridDim; }
  static __device__ uint64_t num_blocks() { return uint64_t{gridDim.x} * gridDim.y * gridDim.z; }
  static __device__ uint64_t block_rank() {
    return (uint64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  }
  static __device__ uint64_t num_threads() { return num_blocks() * thread_block::size(); }
  static __device__ uint64_t size() { return num_threads(); }
  static __device__ uint64_t thread_rank() {
    return block_rank() * thread_block::size() + thread_block::thread_rank();
  }
};

FERRULE_FUNCTION thread_block this_thread_block() { return {}; }
FERRULE_FUNCTION grid_group this_grid() { return {}; }

}  // namespace cooperative_groups

namespace cg = cooperative_groups;
