// The element types as kernels see them. Include "ferrule/gpu/backend.h" to get this.
#pragma once

namespace ferrule::shader {

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long;
static_assert(sizeof(int64) == 8, "long must have 64 bits");

struct Float16 {
  uint16 bits;
};
struct BFloat16 {
  uint16 bits;
};
struct Complex64 {
  float real;
  float imag;
};

struct Index3 {
  uint32 x;
  uint32 y;
  uint32 z;
};

/// For a kernel that has no use for a threadgroup's memory.
struct NothingShared {};

FERRULE_CONSTANT constexpr int warp_size = 32;

template <typename A, typename B>
FERRULE_CONSTANT constexpr bool is_same = false;
template <typename T>
FERRULE_CONSTANT constexpr bool is_same<T, T> = true;

template <typename T>
FERRULE_CONSTANT constexpr bool is_half = is_same<T, Float16> || is_same<T, BFloat16>;
template <typename T>
FERRULE_CONSTANT constexpr bool is_signed =
    is_same<T, int8> || is_same<T, int16> || is_same<T, int32> || is_same<T, int64>;
template <typename T>
FERRULE_CONSTANT constexpr bool is_integer =
    is_signed<T> || is_same<T, uint8> || is_same<T, uint16> || is_same<T, uint32> ||
    is_same<T, uint64>;
template <typename T>
FERRULE_CONSTANT constexpr bool is_bool = is_same<T, bool>;
template <typename T>
FERRULE_CONSTANT constexpr bool is_complex = is_same<T, Complex64>;
/// float, and double where the back end has it.
template <typename T>
FERRULE_CONSTANT constexpr bool is_float =
    !is_integer<T> && !is_bool<T> && !is_half<T> && !is_complex<T>;

template <bool Condition, typename IfTrue, typename IfFalse>
struct Choice {
  using Type = IfTrue;
};
template <typename IfTrue, typename IfFalse>
struct Choice<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};

/// The type that arithmetic on T is done in.
template <typename T>
using Wide = typename Choice<is_half<T>, float, T>::Type;
/// An unsigned type that holds T, and that the language does not promote to a signed one.
template <typename T>
using Word = typename Choice<sizeof(T) == 8, uint64, uint32>::Type;

template <typename T>
FERRULE_FUNCTION T smaller(T a, T b) {
  return b < a ? b : a;
}

}  // namespace ferrule::shader
