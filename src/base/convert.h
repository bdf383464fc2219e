// Conversion between element types, as MapOp::Cast defines it.
#pragma once

#include <complex>
#include <limits>
#include <type_traits>

#include "ferrule/half.h"

namespace ferrule::detail {

template <typename T>
inline constexpr bool is_half_type = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;
template <typename T>
inline constexpr bool is_complex_type = std::is_same_v<T, std::complex<float>>;

template <typename To, typename From>
constexpr To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (is_half_type<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != From{};
  } else if constexpr (is_complex_type<From>) {
    return convert<To>(value.real());
  } else if constexpr (is_half_type<To> || is_complex_type<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value > static_cast<From>(Limits::min())) return static_cast<To>(value);
    return value < 0 ? Limits::min() : To{0};  // NaN fails every comparison.
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace ferrule::detail
