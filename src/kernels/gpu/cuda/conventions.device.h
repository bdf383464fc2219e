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

/// Its arithmetic rounds as that of one element does.
template <typename T>
struct alignas(4) NarrowPair {
  T x;
  T y;
};

#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#define FLT_MAX 0x1.fffffep127f

// The toolkit's names for one kind of 16-bit float, which its functions call `name`.
#define FERRULE_NARROW_NAMES(T, type, name)                                                 \
  using __##type = T;                                                                       \
  using __##type##2 = NarrowPair<T>;                                                        \
  inline float __##name##2float(T x) { return x; }                                          \
  inline T __float2##name(float x) { return x; }                                            \
  inline T __float2##name##_rn(float x) { return x; }                                       \
  inline T __int2##name##_rn(int x) { return x; }                                           \
  inline T __ushort_as_##name(uint16_t bits) { return __builtin_bit_cast(T, bits); }        \
  inline uint16_t __##name##_as_ushort(T x) { return x.bits.bits; }                         \
  inline float2 __##name##22float2(NarrowPair<T> pair) { return {pair.x, pair.y}; }         \
  inline NarrowPair<T> __floats2##name##2_rn(float x, float y) { return {x, y}; }           \
  inline NarrowPair<T> __float22##name##2_rn(float2 pair) { return {pair.x, pair.y}; }      \
  inline NarrowPair<T> __float2##name##2_rn(float x) { return {x, x}; }                     \
  inline NarrowPair<T> __##name##2##name##2(T x) { return {x, x}; }                         \
  inline NarrowPair<T> __halves2##name##2(T x, T y) { return {x, y}; }                      \
  inline T __low2##name(NarrowPair<T> pair) { return pair.x; }                              \
  inline T __high2##name(NarrowPair<T> pair) { return pair.y; }                             \
  inline float __low2float(NarrowPair<T> pair) { return pair.x; }                           \
  inline float __high2float(NarrowPair<T> pair) { return pair.y; }                          \
  inline T __ldg(const T* address) { return *address; }                                     \
  inline T __hfma(T a, T b, T c) { return fmaf(a, b, c); }                                  \
  inline NarrowPair<T> __hfma2(NarrowPair<T> a, NarrowPair<T> b, NarrowPair<T> c) {         \
    return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y)};                                      \
  }                                                                                         \
  inline T atomicAdd(T* address, T value) {                                                 \
    auto* const bits = reinterpret_cast<uint16_t*>(address);                                \
    for (T before = *address;;) {                                                           \
      const uint16_t seen = atomicCAS(bits, before.bits.bits, T(before + value).bits.bits); \
      if (seen == before.bits.bits) return before;                                          \
      before.bits.bits = seen;                                                              \
    }                                                                                       \
  }
FERRULE_NARROW_NAMES(float16_t, half, half)
FERRULE_NARROW_NAMES(bfloat16_t, nv_bfloat16, bfloat16)
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

#define FERRULE_NARROW_OPERATION(name, formula)                           \
  template <typename Bits>                                                \
  NarrowFloat<Bits> __h##name(NarrowFloat<Bits> a, NarrowFloat<Bits> b) { \
    return formula;                                                       \
  }                                                                       \
  template <typename T>                                                   \
  NarrowPair<T> __h##name##2(NarrowPair<T> a, NarrowPair<T> b) {          \
    return {__h##name(a.x, b.x), __h##name(a.y, b.y)};                    \
  }
FERRULE_NARROW_OPERATION(add, a + b)
FERRULE_NARROW_OPERATION(sub, a - b)
FERRULE_NARROW_OPERATION(mul, (a * b))
FERRULE_NARROW_OPERATION(max, fmaxf(a, b))
FERRULE_NARROW_OPERATION(min, fminf(a, b))

/// A number for each axis of an array.
template <typename T>
struct Axes {
  T values[32];

  __device__ const T* data() const { return values; }
  __device__ T operator[](int axis) const { return values[axis]; }
};

/// The offset of the element that comes `index`-th in row-major order.
template <typename Offset = int64_t, typename Index>
Offset elem_to_loc(Index index, const int* shape, const int64_t* strides, int rank) {
  Offset offset = 0;
  for (int axis = rank; axis-- > 0 && index != 0; index /= shape[axis])
    offset += Offset(index % shape[axis]) * Offset(strides[axis]);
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

/// Neighbouring lanes of a warp.
template <unsigned Size>
struct thread_block_tile {
  static unsigned size() { return Size; }
  static unsigned num_threads() { return Size; }
  static unsigned thread_rank() { return thread_block::thread_rank() % Size; }
  static unsigned meta_group_rank() { return thread_block::thread_rank() / Size; }
  static unsigned meta_group_size() { return (thread_block::size() + Size - 1) / Size; }
  static unsigned lanes() { return ~0U >> (32 - Size) << (meta_group_rank() * Size % 32); }
  static void sync() { __syncwarp(lanes()); }

  template <typename T>
  static T shfl(T value, unsigned rank) {
    return __shfl_sync(lanes(), +value, rank, Size);
  }
  template <typename T>
  static T shfl_xor(T value, unsigned mask) {
    return __shfl_xor_sync(lanes(), +value, mask, Size);
  }
  template <typename T>
  static T shfl_down(T value, unsigned delta) {
    return __shfl_down_sync(lanes(), +value, delta, Size);
  }
  template <typename T>
  static T shfl_up(T value, unsigned delta) {
    return __shfl_up_sync(lanes(), +value, delta, Size);
  }
};

template <unsigned Size>
thread_block_tile<Size> tiled_partition(thread_block) {
  return {};
}

#define FERRULE_REDUCER(name, formula)               \
  template <typename T>                              \
  struct name {                                      \
    T operator()(T a, T b) const { return formula; } \
  };
FERRULE_REDUCER(plus, a + b)
FERRULE_REDUCER(less, b < a ? b : a)
FERRULE_REDUCER(greater, a < b ? b : a)

template <unsigned Size, typename T, typename Op>
T reduce(thread_block_tile<Size> tile, T value, Op op) {
#pragma unroll
  for (unsigned step = Size / 2; step > 0; step /= 2) value = op(value, tile.shfl_xor(value, step));
  return value;
}

FERRULE_FUNCTION thread_block this_thread_block() { return {}; }
FERRULE_FUNCTION grid_group this_grid() { return {}; }

}  // namespace cooperative_groups

namespace cg = cooperative_groups;
