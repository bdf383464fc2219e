// What kernels that were written for MLX's `metal_kernel` expect to find. This is Metal source,
// which is translated for the other devices as the user's is. See Note [Metal elsewhere].
#pragma once

#define MLX_MTL_CONST static constant constexpr const
#define MLX_MTL_PRAGMA_UNROLL _Pragma("clang loop unroll(full)")

typedef half float16_t;
typedef float float32_t;
typedef bfloat bfloat16_t;

/// `min` and `max` are infinite for floats.
template <typename T>
struct Limits {
  static constant constexpr T max = numeric_limits<T>::max();
  static constant constexpr T min = numeric_limits<T>::min();
  static constant constexpr T finite_max = max;
  static constant constexpr T finite_min = min;
};

#define FERRULE_FLOAT_LIMITS(T, largest)                  \
  template <>                                             \
  struct Limits<T> {                                      \
    static constant constexpr T max = T(INFINITY);        \
    static constant constexpr T min = T(-INFINITY);       \
    static constant constexpr T finite_max = T(largest);  \
    static constant constexpr T finite_min = T(-largest); \
  };
FERRULE_FLOAT_LIMITS(float, 0x1.fffffep127f)
FERRULE_FLOAT_LIMITS(half, 65504.0f)
FERRULE_FLOAT_LIMITS(bfloat, 0x1.fep127f)

struct complex64_t {
  float real;
  float imag;

  complex64_t() = default;
  constexpr complex64_t(float real_part, float imaginary_part = 0)
      : real(real_part), imag(imaginary_part) {}
  explicit operator float() const { return real; }
};

inline complex64_t operator-(complex64_t a) { return {-a.real, -a.imag}; }
inline complex64_t operator+(complex64_t a, complex64_t b) {
  return {a.real + b.real, a.imag + b.imag};
}
inline complex64_t operator-(complex64_t a, complex64_t b) { return a + -b; }
inline complex64_t operator*(complex64_t a, complex64_t b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
/// Scaled first, so that the divisor's square stays in range.
inline complex64_t operator/(complex64_t a, complex64_t b) {
  const float scale = fabs(b.real) > fabs(b.imag) ? b.real : b.imag;
  const complex64_t turned{b.real / scale, -b.imag / scale};
  const complex64_t product = a * turned;
  const float size = (b * turned).real;
  return {product.real / size, product.imag / size};
}
inline bool operator==(complex64_t a, complex64_t b) {
  return a.real == b.real && a.imag == b.imag;
}
inline bool operator!=(complex64_t a, complex64_t b) { return !(a == b); }
inline bool operator<(complex64_t a, complex64_t b) {
  return a.real < b.real || (a.real == b.real && a.imag < b.imag);
}
inline bool operator>(complex64_t a, complex64_t b) { return b < a; }
inline bool operator<=(complex64_t a, complex64_t b) { return a < b || a == b; }
inline bool operator>=(complex64_t a, complex64_t b) { return b <= a; }

#define FERRULE_COMPLEX_ASSIGNMENT(space, op)                                     \
  inline space complex64_t& operator op##=(space complex64_t& a, complex64_t b) { \
    const complex64_t result = complex64_t(a.real, a.imag) op b;                  \
    a.real = result.real;                                                         \
    a.imag = result.imag;                                                         \
    return a;                                                                     \
  }
#define FERRULE_COMPLEX_ASSIGNMENTS(space) \
  FERRULE_COMPLEX_ASSIGNMENT(space, +)     \
  FERRULE_COMPLEX_ASSIGNMENT(space, -)     \
  FERRULE_COMPLEX_ASSIGNMENT(space, *)     \
  FERRULE_COMPLEX_ASSIGNMENT(space, /)
FERRULE_COMPLEX_ASSIGNMENTS(thread)

/// The quotient makes up for the rounding of 1 + x.
template <typename T>
inline T log1p(T value) {
  const float x = float(value);
  const float sum = 1 + x;
  return T(sum == 1 || sum == INFINITY ? x : x * (precise::log(sum) / (sum - 1)));
}

template <typename T, typename U>
constexpr T ceildiv(T count, U size) {
  return (count + size - 1) / size;
}

/// The offset of the element that comes `index`-th in row-major order.
template <typename Offset = long, typename Index>
inline Offset elem_to_loc(Index index, constant int* shape, constant long* strides, int rank) {
  Offset offset = 0;
  for (int axis = rank; axis-- > 0 && index != 0; index /= shape[axis])
    offset += Offset(index % shape[axis]) * Offset(strides[axis]);
  return offset;
}

/// Here x and y are places along the last two axes, and z counts along the others.
template <typename Offset = long>
inline Offset elem_to_loc(uint3 place, constant int* shape, constant long* strides, int rank) {
  return place.x * Offset(strides[rank - 1]) + place.y * Offset(strides[rank - 2]) +
         elem_to_loc<Offset>(place.z, shape, strides, rank - 2);
}

typedef ferrule::msl::Geometry ferrule_Geometry;

/// Its functions have the names of Metal's attributes.
struct ferrule_Thread {
  typedef ferrule::msl::Extent Extent;
  enum : uint { simd_width = ferrule::msl::simd_width };

  ferrule::msl::Place place;

  static uint3 vector(Extent extent) { return uint3{extent.x, extent.y, extent.z}; }
  static uint groups(Extent threads, uint size) { return ceildiv(volume(threads), size); }

  uint3 threads_per_grid() const { return vector(place.geometry.threads); }
  uint3 threadgroups_per_grid() const { return vector(place.geometry.threadgroups); }
  uint3 threads_per_threadgroup() const { return vector(place.group.size); }
  uint3 dispatch_threads_per_threadgroup() const { return vector(place.geometry.whole_group); }
  uint3 thread_position_in_grid() const { return vector(place.in_grid); }
  uint3 threadgroup_position_in_grid() const { return vector(place.group.position); }
  uint3 thread_position_in_threadgroup() const {
    return vector(place.in_grid) - vector(place.group.origin);
  }
  uint thread_index_in_threadgroup() const { return place.index; }

  uint thread_execution_width() const { return simd_width; }
  uint threads_per_simdgroup() const { return simd_width; }
  uint thread_index_in_simdgroup() const { return place.index % simd_width; }
  uint simdgroup_index_in_threadgroup() const { return place.index / simd_width; }
  uint simdgroups_per_threadgroup() const { return groups(place.group.size, simd_width); }
  uint dispatch_simdgroups_per_threadgroup() const {
    return groups(place.geometry.whole_group, simd_width);
  }
  uint thread_index_in_quadgroup() const { return place.index % 4; }
  uint quadgroup_index_in_threadgroup() const { return place.index / 4; }
  uint quadgroups_per_threadgroup() const { return groups(place.group.size, 4); }
  uint dispatch_quadgroups_per_threadgroup() const { return groups(place.geometry.whole_group, 4); }
};
