// A few elements that one thread holds, loads and stores together.
#pragma once

#include "ferrule/gpu/backend.h"

namespace ferrule::shader {

/// `Lanes` is a power of two. `get` and `set` move an element's bits; `wide` gives its value.
template <typename T, int Lanes, bool Packed = is_half<T>>
struct alignas(sizeof(T) * Lanes < 16 ? sizeof(T) * Lanes : 16) Vector {
  T lanes[Lanes];

  FERRULE_FUNCTION T get(int lane) const { return lanes[lane]; }
  FERRULE_FUNCTION void set(int lane, T value) { lanes[lane] = value; }
  FERRULE_FUNCTION T wide(int lane) const { return lanes[lane]; }
};

/// 16-bit floats stay in pairs, which is how the hardware converts them and computes on them. A
/// vector of one lane has a spare half, and so is not the layout of memory.
template <typename T, int Lanes>
struct alignas(Lanes == 1  ? 4
               : Lanes < 8 ? 2 * Lanes
                           : 16) Vector<T, Lanes, true> {
  uint32 pairs[(Lanes + 1) / 2];

  FERRULE_FUNCTION T get(int lane) const { return {uint16(pairs[lane / 2] >> (lane % 2 * 16))}; }
  FERRULE_FUNCTION void set(int lane, T value) {
    const uint32 other = pairs[lane / 2] & (lane % 2 == 0 ? 0xffff0000 : 0xffff);
    pairs[lane / 2] = other | (uint32(value.bits) << (lane % 2 * 16));
  }
  FERRULE_FUNCTION float wide(int lane) const {
    return lane % 2 == 0 ? Pair<T>::first(pairs[lane / 2]) : Pair<T>::second(pairs[lane / 2]);
  }
};

template <typename T>
FERRULE_FUNCTION Wide<T> widen(T value) {
  if constexpr (is_half<T>) {
    return Pair<T>::first(value.bits);
  } else {
    return value;
  }
}

template <typename T>
FERRULE_FUNCTION T narrow(Wide<T> value) {
  if constexpr (is_half<T>) {
    return {uint16(Pair<T>::make(value, 0.0F))};
  } else {
    return value;
  }
}

template <typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> narrow(Vector<Wide<T>, Lanes> values) {
  if constexpr (is_half<T>) {
    Vector<T, Lanes> result;
#pragma unroll
    for (int i = 0; i < Lanes; i += 2) {
      result.pairs[i / 2] = Pair<T>::make(values.lanes[i], values.lanes[(i + 1) % Lanes]);
    }
    return result;
  } else {
    return values;
  }
}

template <int Lanes, typename T>
FERRULE_FUNCTION Vector<T, Lanes> repeat(T value) {
  Vector<T, Lanes> result = {};
#pragma unroll
  for (int i = 0; i < Lanes; ++i) result.set(i, value);
  return result;
}

/// The address is aligned as the vector is, or on Metal to 8 bytes.
template <int Lanes, typename T>
FERRULE_FUNCTION Vector<T, Lanes> load_vector(FERRULE_DEVICE const T* address) {
  return load_whole(reinterpret_cast<FERRULE_DEVICE const Vector<T, Lanes>*>(address));
}

template <int Lanes, typename T>
FERRULE_FUNCTION void store_vector(FERRULE_DEVICE T* address, Vector<T, Lanes> values) {
  *reinterpret_cast<FERRULE_DEVICE Vector<T, Lanes>*>(address) = values;
}

/// Lanes from `count` on are zero, and their addresses are not touched.
template <int Lanes, typename T, typename Offset>
FERRULE_FUNCTION Vector<T, Lanes> load_lanes(FERRULE_DEVICE const T* data, Offset offset,
                                             Offset stride, int count) {
  Vector<T, Lanes> values = {};
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    T value = T();  // Metal has no conditional between two address spaces.
    if (i < count) value = data[offset + i * stride];
    values.set(i, value);
  }
  return values;
}

template <int Lanes, typename T, typename Offset>
FERRULE_FUNCTION void store_lanes(FERRULE_DEVICE T* data, Offset offset, Offset stride, int count,
                                  Vector<T, Lanes> values) {
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    if (i < count) data[offset + i * stride] = values.get(i);
  }
}

}  // namespace ferrule::shader
