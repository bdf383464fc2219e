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

__noinline__ inline unsigned wait_for_turn(unsigned position) {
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

/// Waits until no lane is at a lower position, and gives those that are at this one.
inline unsigned meet(unsigned position) {
  return __activemask() == all_lanes ? all_lanes : wait_for_turn(position);
}

/// Exchanges come before all joins, and those that take different instructions stay apart.
enum Exchange : unsigned { Vote, Fence, Shuffle, Reduce, Scan, Kinds };
template <typename T>
constexpr unsigned position_of(Exchange kind) {
  return sizeof(T) * Kinds + kind;
}

inline void join(unsigned position) { meet(0x10000 + position); }

inline void barrier() {
#if FERRULE_LANES_MEET
  meet(Scheduler::barrier);
#endif
  __syncthreads();
}

inline void simd_barrier() { __syncwarp(meet(Fence)); }
inline unsigned ballot(bool vote) { return __ballot_sync(meet(Vote), vote); }

template <typename T>
T read_lane(unsigned lanes, T value, unsigned source) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
  for (unsigned& word : words) word = __shfl_sync(lanes, word, source);
  memcpy(&value, words, sizeof(T));
  return value;
}

template <typename T>
T shuffle(T value, unsigned source) {
  const unsigned lanes = meet(position_of<T>(Shuffle));
  const T other = read_lane(lanes, value, source);
  return (lanes >> source & 1) != 0 ? other : T();
}

/// Over those of `lanes` that are below `end`, one by one.
template <typename Op, typename T>
__noinline__ T fold(unsigned lanes, T value, unsigned end) {
  T result = Op::template identity<T>();
  for (unsigned rest = lanes; rest != 0; rest &= rest - 1) {
    const unsigned source = __ffs(rest) - 1;
    const T other = read_lane(lanes, value, source);
    if (source < end) result = Op::apply(result, other);
  }
  return result;
}

template <typename Op, typename T>
T reduce(T value) {
  const unsigned lanes = meet(position_of<T>(Reduce));
  if (lanes != all_lanes) return fold<Op>(lanes, value, simd_width);
#pragma unroll
  for (unsigned step = simd_width / 2; step > 0; step /= 2)
    value = Op::apply(value, __shfl_xor_sync(all_lanes, value, step));
  return value;
}

/// Over the lanes below this one.
template <typename Op, typename T>
T scan(T value) {
  const unsigned lanes = meet(position_of<T>(Scan));
  if (lanes != all_lanes) return fold<Op>(lanes, value, lane());
#pragma unroll
  for (unsigned step = 1; step < simd_width; step *= 2) {
    const T other = __shfl_up_sync(all_lanes, value, step);
    if (lane() >= step) value = Op::apply(other, value);
  }
  value = __shfl_up_sync(all_lanes, value, 1);
  return lane() == 0 ? Op::template identity<T>() : value;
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
