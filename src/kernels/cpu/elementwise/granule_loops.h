// Map loops in plain C++. A granule has a fixed size and its results go to a local array first, so
// the compiler vectorises what it can, for the processor that the caller is built for.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/cpu/elementwise/element_ops.h"
#include "kernels/cpu/elementwise/loops.h"

namespace ferrule::detail::cpu {

/// A bool is read as a byte: lanes past the end of a block, and files, may hold any value.
template <typename T>
T element(const std::byte* data, std::int64_t index) {
  if constexpr (std::is_same_v<T, bool>) {
    return data[index] != std::byte{0};
  } else {
    T value;
    std::memcpy(static_cast<void*>(&value), data + index * sizeof(T), sizeof(T));
    return value;
  }
}

template <typename T>
struct Granule {
  const std::byte* data;

  Granule(const Source& source, std::int64_t first)
      : data(source.data + first * source.stride * sizeof(T)) {}
  T operator[](int lane) const { return element<T>(data, lane); }
};

template <typename Function>
void write_granule(std::byte* out, std::int64_t first, const Function& value_of) {
  static_assert(!std::is_void_v<decltype(value_of(0))>, "each op needs a line in `on_elements`");
  std::array<decltype(value_of(0)), granule> results;
  for (int lane = 0; lane < granule; ++lane) results[lane] = value_of(lane);
  std::memcpy(out + first * sizeof(results[0]), results.data(), sizeof(results));
}

template <MapOp op, typename T>
void plain_loop(std::byte* out, const Source* sources, std::int64_t count) {
  constexpr int arity = row_of(op).arity;
  for (std::int64_t i = 0; i < count; i += granule) {
    const Granule<T> last(sources[arity - 1], i);
    if constexpr (arity == 1) {
      write_granule(out, i, [&](int lane) { return scalar::on_elements<op>(last[lane]); });
    } else if constexpr (arity == 2) {
      const Granule<T> first(sources[0], i);
      write_granule(out, i,
                    [&](int lane) { return scalar::on_elements<op>(first[lane], last[lane]); });
    } else {
      const Granule<bool> condition(sources[0], i);
      const Granule<T> chosen(sources[1], i);
      write_granule(out, i, [&](int lane) {
        const T if_true = chosen[lane];
        const T if_false = last[lane];
        return condition[lane] ? if_true : if_false;
      });
    }
  }
}

template <typename To, typename From>
void cast_loop(std::byte* out, const Source* sources, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += granule) {
    const Granule<From> from(sources[0], i);
    write_granule(out, i, [&](int lane) { return convert<To>(from[lane]); });
  }
}

/// Signed integers share the loops of unsigned ones where the bits come out the same.
template <MapOp op, typename T>
constexpr auto shared_type() {
  using enum MapOp;
  constexpr std::array ops{Negative, BitwiseNot, Add,       Subtract,   Multiply,  Equal,
                           NotEqual, BitwiseAnd, BitwiseOr, BitwiseXor, LeftShift, Select};
  if constexpr (std::is_integral_v<T> && std::is_signed_v<T> &&
                std::find(ops.begin(), ops.end(), op) != ops.end()) {
    return std::make_unsigned_t<T>{};
  } else {
    return T{};
  }
}

}  // namespace ferrule::detail::cpu
