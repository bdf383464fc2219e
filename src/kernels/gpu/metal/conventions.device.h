// What kernels that were written for MLX's `metal_kernel` expect to find.
#pragma once

#include <metal_stdlib>

using namespace metal;

typedef half float16_t;
typedef float float32_t;
#if __METAL_VERSION__ >= 310
typedef bfloat bfloat16_t;
#endif

struct complex64_t {
  float real;
  float imag;
};

struct Index3 {
  uint x;
  uint y;
  uint z;
};

inline bool is_beyond(uint3 position, uint3 grid) {
  return position.x >= grid.x || position.y >= grid.y || position.z >= grid.z;
}

template <typename T, typename U>
inline T ceildiv(T count, U size) {
  return (count + size - 1) / size;
}

/// The offset of the element that comes `index`-th in row-major order.
template <typename Index>
inline long elem_to_loc(Index index, constant int* shape, constant long* strides, int rank) {
  long offset = 0;
  for (int axis = rank; axis-- > 0; index /= shape[axis])
    offset += long(index % shape[axis]) * strides[axis];
  return offset;
}
