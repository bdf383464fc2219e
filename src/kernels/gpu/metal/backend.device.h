// What the portable kernels need of a back end, in the Metal Shading Language.
#pragma once

#include <metal_stdlib>

// Before version 4.0 the language is C++14, and has these as extensions.
#pragma clang diagnostic ignored "-Wc++17-extensions"
#pragma METAL fp contract(off)

#define FERRULE_FUNCTION inline __attribute__((always_inline))
#define FERRULE_DEVICE device
#define FERRULE_SHARED threadgroup
#define FERRULE_THREAD thread
#define FERRULE_CONSTANT constant

#include "ferrule/gpu/types.h"

namespace ferrule::shader {

/// A union, since `as_type` takes no struct.
template <typename To, typename From>
FERRULE_FUNCTION To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From), "the sizes differ");
  union {
    From from;
    To to;
  } both = {value};
  return both.to;
}

/// Where a thread is, and how it meets the others of its threadgroup.
struct Context {
  Index3 member;
  Index3 group;
  Index3 members;
  Index3 groups;

  FERRULE_FUNCTION Index3 thread_index() const { return member; }
  FERRULE_FUNCTION Index3 group_index() const { return group; }
  FERRULE_FUNCTION Index3 group_size() const { return members; }
  FERRULE_FUNCTION Index3 grid_size() const { return groups; }

  FERRULE_FUNCTION void barrier() const {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  }
  /// After it, the threads also see what each other stored in buffers.
  FERRULE_FUNCTION void buffer_barrier() const {
    metal::threadgroup_barrier(metal::mem_flags::mem_device);
  }
  FERRULE_FUNCTION void warp_barrier() const {
    metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup);
  }
  /// A bit for each lane whose condition holds. The whole SIMD group calls it together.
  FERRULE_FUNCTION uint32 ballot(bool condition) const {
    return uint32(metal::simd_vote::vote_t(metal::simd_ballot(condition)));
  }

  /// An integer of one lane, the same for all. The whole SIMD group calls it together.
  template <typename T>
  FERRULE_FUNCTION T broadcast(T value, int lane) const {
    const uint64 low = metal::simd_broadcast(uint32(value), uint16(lane));
    if (sizeof(T) == 4) return T(low);
    return T(uint64(metal::simd_broadcast(uint32(uint64(value) >> 32), uint16(lane))) << 32 | low);
  }

  /// The word of any lane. The whole SIMD group calls it together.
  FERRULE_FUNCTION uint32 shuffle(uint32 word, uint32 lane) const {
    return metal::simd_shuffle(word, uint16(lane));
  }

  /// The value of the lane whose number differs by `mask`. The whole SIMD group calls it together.
  template <typename T>
  FERRULE_FUNCTION T shuffle_xor(T value, int mask) const {
    constexpr int count = (sizeof(T) + 3) / 4;
    union {
      uint32 words[count];
      T whole;
    } both = {};
    both.whole = value;
#pragma unroll
    for (int i = 0; i < count; ++i)
      both.words[i] = metal::simd_shuffle_xor(both.words[i], uint16(mask));
    return both.whole;
  }
};

/// Metal has no way to ask for that.
FERRULE_FUNCTION void prefetch_range(FERRULE_DEVICE const void*, uint32) {}

FERRULE_FUNCTION Index3 to_index(uint3 index) { return {index.x, index.y, index.z}; }

/// The address need be aligned to no more than 8 bytes.
template <typename T>
FERRULE_FUNCTION T load_whole(device const T* address) {
  if constexpr (alignof(T) > 8) {
    struct alignas(8) Words {
      uint32 words[sizeof(T) / 4];
    };
    const Words loaded = *reinterpret_cast<device const Words*>(address);
    return bit_cast<T>(loaded);
  } else {
    return *address;
  }
}

/// Metal takes no hint for what is read once.
template <typename T>
FERRULE_FUNCTION T load_once(device const T* address) {
  return load_whole(address);
}

// Atomic updates. They order nothing else.

FERRULE_FUNCTION uint32 count_atomically(threadgroup uint32* counter, uint32 more = 1) {
  return metal::atomic_fetch_add_explicit(
      reinterpret_cast<threadgroup metal::atomic_uint*>(counter), more,
      metal::memory_order_relaxed);
}

template <typename Op, typename Pointer, typename T>
FERRULE_FUNCTION void update_word(Pointer word, T value) {
  uint32 expected = metal::atomic_load_explicit(word, metal::memory_order_relaxed);
  while (true) {
    const uint32 wanted = as_type<uint32>(Op::apply(as_type<T>(expected), value));
    if (wanted == expected ||
        metal::atomic_compare_exchange_weak_explicit(
            word, &expected, wanted, metal::memory_order_relaxed, metal::memory_order_relaxed))
      return;
  }
}

/// Replaces a value of 4 bytes by `Op::apply` of it and `value`.
template <typename Op, typename T>
FERRULE_FUNCTION void update_atomically(device T* address, T value) {
  update_word<Op>(reinterpret_cast<device metal::atomic_uint*>(address), value);
}
template <typename Op, typename T>
FERRULE_FUNCTION void update_atomically(threadgroup T* address, T value) {
  update_word<Op>(reinterpret_cast<threadgroup metal::atomic_uint*>(address), value);
}

struct AddFloats {
  static FERRULE_FUNCTION float apply(float a, float b) { return a + b; }
};

/// A threadgroup's memory has no atomic floats.
template <typename T>
FERRULE_FUNCTION void add_atomically(threadgroup T* address, T value) {
  if constexpr (is_integer<T>) {
    metal::atomic_fetch_add_explicit(reinterpret_cast<threadgroup metal::atomic_uint*>(address),
                                     uint32(value), metal::memory_order_relaxed);
  } else {
    update_atomically<AddFloats>(address, value);
  }
}

template <typename T>
FERRULE_FUNCTION void add_atomically(device T* address, T value) {
  if constexpr (is_integer<T>) {
    metal::atomic_fetch_add_explicit(reinterpret_cast<device metal::atomic_uint*>(address),
                                     uint32(value), metal::memory_order_relaxed);
  } else {
    metal::atomic_fetch_add_explicit(reinterpret_cast<device metal::atomic_float*>(address), value,
                                     metal::memory_order_relaxed);
  }
}

/// Two 16-bit floats in a word, the first in its low half. Everything rounds to nearest, ties to
/// even.
template <typename Half>
struct Pair {
  static FERRULE_FUNCTION float first(uint32 pair) {
    return is_same<Half, Float16> ? float(as_type<half>(uint16(pair))) : as_type<float>(pair << 16);
  }
  static FERRULE_FUNCTION float second(uint32 pair) { return first(pair >> 16); }
  static FERRULE_FUNCTION uint32 make(float low, float high) {
    return round(low) | (round(high) << 16);
  }
  static FERRULE_FUNCTION uint32 add(uint32 a, uint32 b) {
    return make(first(a) + first(b), second(a) + second(b));
  }
  static FERRULE_FUNCTION uint32 multiply(uint32 a, uint32 b) {
    return make(first(a) * first(b), second(a) * second(b));
  }

  static FERRULE_FUNCTION uint32 round(float value) {
    if (is_same<Half, Float16>) return as_type<uint16>(half(value));
    const uint32 word = as_type<uint32>(value);
    return value != value ? 0x7fff : (word + 0x7fff + ((word >> 16) & 1)) >> 16;
  }
};

FERRULE_FUNCTION uint32 merge_bits(uint32 word, uint32 mask, uint32 others) {
  return (word & mask) | others;
}

}  // namespace ferrule::shader

#include "ferrule/gpu/math.h"
