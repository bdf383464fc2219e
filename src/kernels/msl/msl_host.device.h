// The primitives of Metal's library, for g++ and clang. See Note [Metal elsewhere].
#pragma once

#include "ferrule/gpu/msl_launch.h"

#if !__has_builtin(__builtin_bit_cast)
#error "Metal kernels need g++ 11 or clang 14. FERRULE_CXX may name one."
#endif

// One threadgroup at a time runs on a thread of the pool.
#define FERRULE_THREADGROUP alignas(64) static thread_local
#define FERRULE_BODY static inline
#define FERRULE_ENTRY __attribute__((visibility("default"), flatten))
#define FERRULE_LIBM(name) __builtin_##name##f

#if defined(__x86_64__) && !defined(__clang__) && __has_include(<gnu/libc-version.h>)
#include <features.h>
// glibc has these for whole vectors, but says so only under -ffast-math.
#define FERRULE_VECTOR_LIBM extern "C" __attribute__((simd("notinbranch"), const, nothrow)) float
#if __GLIBC_PREREQ(2, 35)
FERRULE_VECTOR_LIBM expf(float), exp2f(float), logf(float), log2f(float), powf(float, float);
FERRULE_VECTOR_LIBM sinf(float), cosf(float), tanhf(float), atan2f(float, float);
#endif
#endif

namespace ferrule::msl::target {

#if defined(__aarch64__)
constexpr bool converts_half = true;
inline float from_half(unsigned short bits) { return __builtin_bit_cast(__fp16, bits); }
inline unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, __fp16(x)); }
#else
#if defined(__F16C__) && !FERRULE_IS_STRAIGHT
constexpr bool converts_half = true;
#else  // Arithmetic on the bits lets the compiler put several threads in a vector.
constexpr bool converts_half = false;
#endif
inline float from_half(unsigned short bits) {
  float x = __builtin_bit_cast(float, unsigned{bits});
  asm("vcvtph2ps %0, %0" : "+x"(x));
  return x;
}
inline unsigned short to_half(float x) {
  asm("vcvtps2ph $0, %0, %0" : "+x"(x));
  return __builtin_bit_cast(unsigned, x);
}
#endif
constexpr bool converts_bfloat = false;
unsigned short to_bfloat(float x);

inline float maximum(float a, float b) { return (a < b) | (a != a) ? b : a; }
inline float minimum(float a, float b) { return (b < a) | (a != a) ? b : a; }
inline int count_ones(unsigned long x) { return __builtin_popcountl(x); }
inline int leading_zeros(unsigned long x) { return x == 0 ? 64 : __builtin_clzl(x); }

static thread_local Scheduler* scheduler;

#if FERRULE_THREADS_MEET
template <typename Body>
void run(const HostCall& call, Body body) {
  scheduler = call.scheduler;
  body(place_of(call.geometry, call.group, scheduler->current));
}
#else
template <typename Body>
void run(const HostCall& call, Body body) {
  const Geometry geometry = call.geometry;
  const Extent grid = geometry.threads;
  const Extent whole = geometry.whole_group;
  const unsigned long first_row = call.begin / grid.x;
  unsigned x = call.begin % grid.x;
  unsigned y = first_row % grid.y;
  unsigned z = first_row / grid.y;
  for (unsigned long left = call.end - call.begin; left != 0;) {
    const Group group = group_at(geometry, {x / whole.x, y / whole.y, z / whole.z});
    const Extent origin = group.origin;
    const unsigned row_index = ((z - origin.z) * group.size.y + y - origin.y) * group.size.x;
    const unsigned limit = FERRULE_KNOWS_THREADGROUPS ? origin.x + group.size.x : grid.x;
    const unsigned end = limit - x < left ? limit : x + left;
    // The compiler makes vectors only once it sees that an index, signed or not, cannot wrap.
    for (unsigned long i = x; i < (end & 0x7fffffff); ++i)
      body(Place{geometry, group, {unsigned(i), y, z}, row_index + unsigned(i) - origin.x});
    left -= end - x;
    x = end == grid.x ? 0 : end;
    if (x == 0 && ++y == grid.y) y = 0, ++z;
  }
}
#endif

// Meetings. A lane leaves its value on its stack, and one call works on those of all the lanes.

inline unsigned lane() { return scheduler->current % simd_width; }
inline void join(unsigned position) { scheduler->join(*scheduler, position); }
inline void barrier() { join(Scheduler::barrier); }

/// `Combine::apply` gets a T for each lane, which is `Combine::absent()` for one that is not there.
template <typename Combine, typename T>
T exchange(T value) {
  const Scheduler::Combine combine = [](void* const* values, unsigned lanes) {
    T all[simd_width];
    for (unsigned i = 0; i < simd_width; ++i)
      all[i] = (lanes >> i & 1) != 0 ? *static_cast<T*>(values[i]) : Combine::absent();
    Combine::apply(all);
    for (unsigned i = 0; i < simd_width; ++i) {
      if ((lanes >> i & 1) != 0) *static_cast<T*>(values[i]) = all[i];
    }
  };
  scheduler->exchange(*scheduler, combine, &value);
  return value;
}

inline void simd_barrier() {
  scheduler->exchange(
      *scheduler, [](void* const*, unsigned) {}, nullptr);
}

template <typename T>
T shuffle(T value, unsigned source) {
  struct Wish {
    T value;
    unsigned source;

    static Wish absent() { return {}; }
    static void apply(Wish* all) {
      T given[simd_width];
      for (unsigned i = 0; i < simd_width; ++i) given[i] = all[i].value;
      for (unsigned i = 0; i < simd_width; ++i) all[i].value = given[all[i].source];
    }
  };
  return exchange<Wish>(Wish{value, source}).value;
}

/// In CUDA's order.
template <typename Op, typename T>
T reduce(T value) {
  struct Reduce {
    static T absent() { return Op::template identity<T>(); }
    static void apply(T* all) {
      for (unsigned step = simd_width / 2; step > 0; step /= 2) {
        for (unsigned i = 0; i < step; ++i) all[i] = Op::apply(all[i], all[i + step]);
      }
      for (unsigned i = 1; i < simd_width; ++i) all[i] = all[0];
    }
  };
  return exchange<Reduce>(value);
}

/// Over the lanes below this one.
template <typename Op, typename T>
T scan(T value) {
  struct Scan {
    static T absent() { return Op::template identity<T>(); }
    static void apply(T* all) {
      T sum = absent();
      for (unsigned i = 0; i < simd_width; ++i) {
        const T next = Op::apply(sum, all[i]);
        all[i] = sum;
        sum = next;
      }
    }
  };
  return exchange<Scan>(value);
}

inline unsigned ballot(bool vote) {
  struct Ballot {
    static unsigned absent() { return 0; }
    static void apply(unsigned* all) {
      for (unsigned i = 1; i < simd_width; ++i) all[0] |= all[i] << i;
      for (unsigned i = 1; i < simd_width; ++i) all[i] = all[0];
    }
  };
  return exchange<Ballot>(unsigned{vote});
}

/// Adds the product of two matrices, given by each lane's pair of elements. All lanes call it.
template <typename A, typename B>
void multiply_accumulate(float (&sums)[2], A a, B b) {
  using Pair = float[2];
  using Matrix = float[8][8];
  const Scheduler::Combine combine = [](void* const* values, unsigned lanes) {
    if (lanes != ~0U) return;
    const auto pair = [&](unsigned row, unsigned column, int which) {
      return static_cast<Pair*>(values[matrix_lane(row, column)])[which];
    };
    Matrix left, right, result;
#pragma GCC unroll 32
    for (unsigned i = 0; i < 64; i += 2) {
      __builtin_memcpy(&left[i / 8][i % 8], pair(i / 8, i % 8, 0), sizeof(Pair));
      __builtin_memcpy(&right[i / 8][i % 8], pair(i / 8, i % 8, 1), sizeof(Pair));
      __builtin_memcpy(&result[i / 8][i % 8], pair(i / 8, i % 8, 2), sizeof(Pair));
    }
    using Row = float __attribute__((vector_size(32), aligned(4)));
    for (unsigned i = 0; i < 64; ++i)
      *reinterpret_cast<Row*>(result[i / 8]) +=
          left[i / 8][i % 8] * *reinterpret_cast<Row*>(right[i % 8]);
#pragma GCC unroll 32
    for (unsigned i = 0; i < 64; i += 2)
      __builtin_memcpy(pair(i / 8, i % 8, 2), &result[i / 8][i % 8], sizeof(Pair));
  };
  Pair own[] = {{a.x, a.y}, {b.x, b.y}, {sums[0], sums[1]}};
  scheduler->exchange(*scheduler, combine, own);
  sums[0] = own[2][0];
  sums[1] = own[2][1];
}

template <bool IsHalf>
constexpr bool has_tensor_cores = false;
template <bool IsHalf>
void multiply_on_tensor_cores(float (&sums)[2], unsigned a, unsigned b);

// Atomics, on values of 4 or 8 bytes.

inline void fence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

template <typename T>
T load(const T* address) {
  T value;
  __atomic_load(address, &value, __ATOMIC_RELAXED);
  return value;
}

template <typename T>
void store(T* address, T value) {
  __atomic_store(address, &value, __ATOMIC_RELAXED);
}

template <typename T>
bool compare_exchange(T* address, T& expected, T desired) {
  return __atomic_compare_exchange(address, &expected, &desired, false, __ATOMIC_RELAXED,
                                   __ATOMIC_RELAXED);
}

template <typename T>
constexpr bool adds_atomically = T(0.5f) == 0;

template <typename T>
T fetch_add(T* address, T value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

}  // namespace ferrule::msl::target
