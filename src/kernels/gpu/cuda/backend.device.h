// What the portable kernels need of a back end, for CUDA. It uses no header of the toolkit.
#pragma once

#define FERRULE_FUNCTION __device__ __forceinline__
// Address spaces, which CUDA does not spell out: buffers, a threadgroup's memory, a thread's own
// variables, and parameters and other constants.
#define FERRULE_DEVICE
#define FERRULE_SHARED
#define FERRULE_THREAD
#define FERRULE_CONSTANT const

#include "ferrule/gpu/types.h"

namespace ferrule::shader {

template <typename To, typename From>
FERRULE_FUNCTION To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

/// Where a thread is, and how it meets the others of its threadgroup.
struct Context {
  // Along x, the part of the grid that a job of a batch has. Outside a batch both are 0.
  uint32 first_group;
  uint32 groups;

  FERRULE_FUNCTION Index3 thread_index() const { return {threadIdx.x, threadIdx.y, threadIdx.z}; }
  FERRULE_FUNCTION Index3 group_index() const {
    return {blockIdx.x - first_group, blockIdx.y, blockIdx.z};
  }
  FERRULE_FUNCTION Index3 group_size() const { return {blockDim.x, blockDim.y, blockDim.z}; }
  FERRULE_FUNCTION Index3 grid_size() const {
    return {groups != 0 ? groups : gridDim.x, gridDim.y, gridDim.z};
  }

  FERRULE_FUNCTION int compute_units() const {
    int units;
    asm("mov.u32 %0, %%nsmid;" : "=r"(units));
    return units;
  }

  FERRULE_FUNCTION void barrier() const { __syncthreads(); }
  /// After it, the threads also see what each other stored in buffers.
  FERRULE_FUNCTION void buffer_barrier() const { barrier(); }
  FERRULE_FUNCTION void warp_barrier() const { __syncwarp(); }
  /// A bit for each lane of the warp whose condition holds. The whole warp calls it together.
  FERRULE_FUNCTION uint32 ballot(bool condition) const {
    return __ballot_sync(0xffffffff, condition);
  }

  /// An integer of one lane, the same for all. The whole warp calls it together.
  template <typename T>
  FERRULE_FUNCTION T broadcast(T value, int lane) const {
    return __shfl_sync(0xffffffff, value, lane);
  }

  /// The word of any lane. The whole warp calls it together.
  FERRULE_FUNCTION uint32 shuffle(uint32 word, uint32 lane) const {
    return __shfl_sync(0xffffffff, word, lane);
  }

  /// The value of the lane whose number differs by `mask`. The whole warp calls it together.
  template <typename T>
  FERRULE_FUNCTION T shuffle_xor(T value, int mask) const {
    constexpr int count = (sizeof(T) + 3) / 4;
    uint32 words[count] = {};
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < count; ++i) words[i] = __shfl_xor_sync(0xffffffff, words[i], mask);
    memcpy(&value, words, sizeof(T));
    return value;
  }
};

// A generated entry point may be started before the kernel ahead of it has finished: see Note
// [Dependent launch].

FERRULE_FUNCTION void start_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FERRULE_FUNCTION void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Asks for the 16-byte pieces of a range to be brought into the cache that all units share.
FERRULE_FUNCTION void prefetch_range(const void* start, uint32 size_bytes) {
#if __CUDA_ARCH__ >= 900
  const uint64 first = (reinterpret_cast<uint64>(start) + 15) & ~uint64(15);
  const uint64 end = (reinterpret_cast<uint64>(start) + size_bytes) & ~uint64(15);
  if (first < end)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first),
                 "r"(uint32(end - first)));
#endif
}

template <typename T>
FERRULE_FUNCTION T load_whole(const T* address) {
  return *address;
}

/// Loads 16 aligned bytes that this kernel does not write or read again, sparing the first cache.
template <typename T>
FERRULE_FUNCTION T load_once(const T* address) {
  struct {
    uint32 x, y, z, w;
  } words;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address));
  return bit_cast<T>(words);
}

/// (word & mask) | others, in one instruction where the compiler would take two.
FERRULE_FUNCTION uint32 merge_bits(uint32 word, uint32 mask, uint32 others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(others));
  return word;
}

// Atomic updates. They order nothing else.

/// Gives the count as it was.
FERRULE_FUNCTION uint32 count_atomically(uint32* counter, uint32 more = 1) {
  return atomicAdd(counter, more);
}

/// Replaces a value of 4 or 8 bytes by `Op::apply` of it and `value`.
template <typename Op, typename T>
FERRULE_FUNCTION void update_atomically(T* address, T value) {
  using Bits = typename Choice<sizeof(T) == 8, unsigned long long, uint32>::Type;
  Bits* const word = reinterpret_cast<Bits*>(address);
  for (Bits expected = *word;;) {
    const Bits wanted = bit_cast<Bits>(Op::apply(bit_cast<T>(expected), value));
    const Bits seen = wanted == expected ? wanted : atomicCAS(word, expected, wanted);
    if (seen == expected) return;
    expected = seen;
  }
}

template <typename T>
FERRULE_FUNCTION void add_atomically(T* address, T value) {
  if constexpr (is_complex<T>) {
    atomicAdd(&address->real, value.real);
    atomicAdd(&address->imag, value.imag);
  } else if constexpr (is_integer<T> && sizeof(T) == 8) {
    atomicAdd(reinterpret_cast<unsigned long long*>(address), value);
  } else {
    atomicAdd(address, value);
  }
}

/// The namespace of the back end's own functions, for those that `math` does not list.
#define FERRULE_LIBRARY

/// Each takes float and double, and is as exact as the back end can make it.
namespace math {

using ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::cosh, ::log10, ::log2, ::sinh,
    ::tan;
using ::ceil, ::copysign, ::fabs, ::floor, ::fma, ::fmod, ::pow, ::rint, ::rsqrt, ::sqrt;
using ::cos, ::erf, ::exp, ::exp2, ::expm1, ::log, ::log1p, ::sin, ::tanh;

FERRULE_FUNCTION int leading_zeros(uint32 word) { return __clz(word); }
FERRULE_FUNCTION int count_bits(uint32 word) { return __popc(word); }
FERRULE_FUNCTION uint32 multiply_high(uint32 a, uint32 b) { return __umulhi(a, b); }
FERRULE_FUNCTION uint64 multiply_high(uint64 a, uint64 b) { return __umul64hi(a, b); }

FERRULE_FUNCTION float maximum_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? a + b : fmaxf(a, b);
#endif
}

FERRULE_FUNCTION float minimum_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? a + b : fminf(a, b);
#endif
}

}  // namespace math

/// Two 16-bit floats in a word, the first in its low half. Everything rounds to nearest, ties to
/// even. The arithmetic rounds once, which gives the same bits as rounding a float32 result does.
template <typename Half>
struct Pair;

template <>
struct Pair<Float16> {
  static FERRULE_FUNCTION float first(uint32 pair) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16>(pair)));
    return value;
  }
  static FERRULE_FUNCTION float second(uint32 pair) {
    float value;
    asm("{.reg .b16 a, b; mov.b32 {a, b}, %1; cvt.f32.f16 %0, b;}" : "=f"(value) : "r"(pair));
    return value;
  }
  static FERRULE_FUNCTION uint32 make(float first, float second) {
    uint32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(first), "f"(second));
#endif
    return pair;
  }
  // Naming the rounding keeps the assembler from contracting a product and a sum.
  static FERRULE_FUNCTION uint32 add(uint32 a, uint32 b) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static FERRULE_FUNCTION uint32 multiply(uint32 a, uint32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
};

template <>
struct Pair<BFloat16> {
  static FERRULE_FUNCTION float first(uint32 pair) { return __uint_as_float(pair << 16); }
  static FERRULE_FUNCTION float second(uint32 pair) { return __uint_as_float(pair & 0xffff0000); }

#if __CUDA_ARCH__ >= 800
  static FERRULE_FUNCTION uint32 make(float first, float second) {
    uint32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
  }
  // sm_80 has only the fused form. Multiplying by 1 and adding -0 change nothing.
  static FERRULE_FUNCTION uint32 add(uint32 a, uint32 b) { return fused(a, 0x3f803f80, b); }
  static FERRULE_FUNCTION uint32 multiply(uint32 a, uint32 b) { return fused(a, b, 0x80008000); }

 private:
  static FERRULE_FUNCTION uint32 fused(uint32 a, uint32 b, uint32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
#else
  static FERRULE_FUNCTION uint32 make(float first, float second) {
    return round(first) | (round(second) << 16);
  }
  static FERRULE_FUNCTION uint32 add(uint32 a, uint32 b) {
    return make(first(a) + first(b), second(a) + second(b));
  }
  static FERRULE_FUNCTION uint32 multiply(uint32 a, uint32 b) {
    return make(first(a) * first(b), second(a) * second(b));
  }

 private:
  static FERRULE_FUNCTION uint32 round(float value) {
    const uint32 word = __float_as_uint(value);
    return value != value ? 0x7fff : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
  }
#endif
};

}  // namespace ferrule::shader
