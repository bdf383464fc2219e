// Comparing the signatures of functions whose types are declared apart.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>

namespace ferrule::detail::cuda {

/// How a value is passed: in so many bytes, which are negative for a floating-point number.
template <typename T>
inline constexpr int passing = static_cast<int>(sizeof(T)) * (std::is_floating_point_v<T> ? -1 : 1);
template <>
inline constexpr int passing<void> = 0;

template <typename Result, typename... Arguments>
constexpr auto passings(Result (* /*function*/)(Arguments...)) {
  return std::array{passing<Result>, passing<Arguments>...};
}
template <typename Function, std::size_t Count>
constexpr auto passings(std::array<Function, Count> functions) {
  return passings(functions[0]);
}

}  // namespace ferrule::detail::cuda
