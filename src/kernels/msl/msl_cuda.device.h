// The primitives of Metal's library, on CUDA. A SIMD group is a warp. See Note [Metal elsewhere].
#pragma once

#include "ferrule/gpu/backend.h"
#include "ferrule/gpu/msl_launch.h"

#define FERRULE_THREADGROUP __shared__ __align__(16)
#define FERRULE_BODY __forceinline__
#define FERRULE_LIBM(name) ::name##f

namespace ferrule::msl::target {

constexpr bool converts_half = true;
constexpr bool converts_bfloat = true;
inline float from_half(unsigned short bits) { return shader::Pair<shader::Float16>::first(bits); }
inline unsigned short to_half(float x) { return shader::Pair<shader::Float16>::make(x, 0); }
inline unsigned short to_bfloat(float x) { return shader::Pair<shader::BFloat16>::make(x, 0); }

inline float maximum(float a, float b) { return fmaxf(a, b); }
inline float minimum(float a, float b) { return fminf(a, b); }
inline int count_ones(unsigned long x) { return __popcll(x); }
inline int leading_zeros(unsigned long x) { return __clzll(x); }

/// A block may hold several small threadgroups, if they have no barrier and no memory.
template <typename Body>
void run(const Geometry& geometry, Body body) {
  unsigned number = blockIdx.x;
  unsigned index = threadIdx.x;
  const unsigned size = volume(geometry.whole_group);
  if (!FERRULE_SHARES_THREADGROUP && size != blockDim.x) {
    number = number * (blockDim.x / size) + index / size;
    index %= size;
    if (number >= volume(geometry.threadgroups)) return;
  }
  const Group group = nth_group(geometry, number);
  if (index < volume(group.size)) body(place_of(geometry, group, index));
}

// Meetings. A warp's instruction waits for all of its lanes that have not ended, wherever in the
// code they come to one.

constexpr unsigned all_lanes = ~0U;

inline unsigned lane() { return threadIdx.x % simd_width; }

/// The usual case, in which nobody is waited for.
inline bool is_converged() { return __activemask() == all_lanes; }

/// Waits until no lane is at a lower position, and gives those that are at this one.
__noinline__ inline unsigned meet(unsigned position) {
  for (;;) {
    const unsigned lanes = __match_any_sync(all_lanes, position);
    const unsigned living = __ballot_sync(all_lanes, true);
    if (lanes == living) return lanes;
    unsigned least = position;
    for (unsigned rest = living; rest != 0; rest &= rest - 1)
      least = ::min(least, __shfl_sync(living, position, __ffs(rest) - 1));
    if (least == position) return lanes;
  }
}

template <typename Exchange, typename... Values>
__noinline__ auto meet_for(Values... values) {
  // Exchanges come before all joins, and those that take different instructions stay apart.
  return Exchange::among(meet(8 * (sizeof(Values) + ... + 0) + Exchange::kind), values...);
}

/// Calls `Exchange::among` with a bit for each lane that does so too.
template <typename Exchange, typename... Values>
auto exchange(Values... values) {
  if (__builtin_expect(is_converged(), true)) return Exchange::among(all_lanes, values...);
  return meet_for<Exchange>(values...);
}

inline void join(unsigned position) {
  if (!is_converged()) meet(0x10000 + position);
}

inline void barrier() {
  if (FERRULE_LANES_MEET && !is_converged()) meet(Scheduler::barrier);
  __syncthreads();
}

template <typename T>
T read_lane(unsigned lanes, T value, unsigned source) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  for (unsigned& word : words) word = __shfl_sync(lanes, word, source);
  memcpy(&value, words, sizeof(T));
  return value;
}

/// Over those of `lanes` that are below `end`, one by one.
template <typename Op, typename T>
T fold(unsigned lanes, T value, unsigned end) {
  T result = Op::template identity<T>();
  for (unsigned rest = lanes; rest != 0; rest &= rest - 1) {
    const unsigned source = __ffs(rest) - 1;
    const T other = read_lane(lanes, value, source);
    if (source < end) result = Op::apply(result, other);
  }
  return result;
}

struct Fence {
  static constexpr unsigned kind = 0;
  static void among(unsigned lanes) { __syncwarp(lanes); }
};

struct Vote {
  static constexpr unsigned kind = 1;
  static unsigned among(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote); }
};

struct Shuffle {
  static constexpr unsigned kind = 2;
  template <typename T>
  static T among(unsigned lanes, T value, unsigned source) {
    const T other = read_lane(lanes, value, source);
    return lanes == all_lanes || (lanes >> source & 1) != 0 ? other : T();
  }
};

template <typename Op>
struct Reduce {
  static constexpr unsigned kind = 3;
  template <typename T>
  static T among(unsigned lanes, T value) {
    if (lanes != all_lanes) return fold<Op>(lanes, value, simd_width);
#pragma unroll
    for (unsigned step = simd_width / 2; step > 0; step /= 2)
      value = Op::apply(value, __shfl_xor_sync(all_lanes, value, step));
    return value;
  }
};

template <typename Op>
struct Scan {
  static constexpr unsigned kind = 4;
  template <typename T>
  static T among(unsigned lanes, T value) {
    if (lanes != all_lanes) return fold<Op>(lanes, value, lane());
#pragma unroll
    for (unsigned step = 1; step < simd_width; step *= 2) {
      const T other = __shfl_up_sync(all_lanes, value, step);
      if (lane() >= step) value = Op::apply(other, value);
    }
    value = __shfl_up_sync(all_lanes, value, 1);
    return lane() == 0 ? Op::template identity<T>() : value;
  }
};

inline void simd_barrier() { exchange<Fence>(); }
inline unsigned ballot(bool vote) { return exchange<Vote>(vote); }

template <typename T>
T shuffle(T value, unsigned source) {
  return exchange<Shuffle>(value, source);
}

template <typename Op, typename T>
T reduce(T value) {
  return exchange<Reduce<Op>>(value);
}

/// Over the lanes below this one.
template <typename Op, typename T>
T scan(T value) {
  return exchange<Scan<Op>>(value);
}

/// Adds the product of two matrices, given by each lane's pair of elements. All lanes call it.
template <typename A, typename B>
void multiply_accumulate(float (&sums)[2], A a, B b) {
  const unsigned row = matrix_row(lane());
  const unsigned column = matrix_column(lane());
#pragma unroll
  for (unsigned k = 0; k < 8; k += 2) {
    const A left = read_lane(all_lanes, a, matrix_lane(row, k));
    const B upper = read_lane(all_lanes, b, matrix_lane(k, column));
    const B lower = read_lane(all_lanes, b, matrix_lane(k + 1, column));
    sums[0] = fmaf(left.y, lower.x, fmaf(left.x, upper.x, sums[0]));
    sums[1] = fmaf(left.y, lower.y, fmaf(left.x, upper.y, sums[1]));
  }
}

template <bool IsHalf>
constexpr bool has_tensor_cores = __CUDA_ARCH__ >= (IsHalf ? 750 : 800);

/// The same for words of two 16-bit floats, on the tensor cores. Their lanes hold the elements in
/// another order, and the right operand transposed.
template <bool IsHalf>
void multiply_on_tensor_cores(float (&sums)[2], unsigned a, unsigned b) {
  const unsigned holder = matrix_lane(lane() / 4, lane() % 4 * 2);
  a = __shfl_sync(all_lanes, a, holder);
  b = __shfl_sync(all_lanes, b, holder);
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(b));
  float product[4] = {};
#define FERRULE_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type                    \
               ".f32 "                                                                  \
               "{%0, %1, %2, %3}, {%4, %4}, {%5}, {%0, %1, %2, %3};"                    \
               : "+f"(product[0]), "+f"(product[1]), "+f"(product[2]), "+f"(product[3]) \
               : "r"(a), "r"(b))
  if constexpr (IsHalf) {
    FERRULE_MMA("f16");
  } else {
    FERRULE_MMA("bf16");
  }
#undef FERRULE_MMA
  const unsigned source = 4 * matrix_row(lane()) + matrix_column(lane()) / 2;
  sums[0] += __shfl_sync(all_lanes, product[0], source);
  sums[1] += __shfl_sync(all_lanes, product[1], source);
}

// Atomics, on values of 4 or 8 bytes.

template <typename T>
using AtomicBits = typename shader::Choice<sizeof(T) == 8, unsigned long long, unsigned>::Type;

inline void fence() { __threadfence(); }

template <typename T>
T load(const T* address) {
  return *static_cast<const volatile T*>(address);
}

template <typename T>
void store(T* address, T value) {
  *static_cast<volatile T*>(address) = value;
}

template <typename T>
bool compare_exchange(T* address, T& expected, T desired) {
  using Bits = AtomicBits<T>;
  const Bits wanted = shader::bit_cast<Bits>(expected);
  const Bits seen =
      atomicCAS(reinterpret_cast<Bits*>(address), wanted, shader::bit_cast<Bits>(desired));
  expected = shader::bit_cast<T>(seen);
  return seen == wanted;
}

template <typename T>
constexpr bool adds_atomically = sizeof(T) == 4;

template <typename T>
T fetch_add(T* address, T value) {
  return atomicAdd(address, value);
}

}  // namespace ferrule::msl::target
