// Arithmetic on sizes, and sizes as text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

namespace ferrule::detail {

inline constexpr std::size_t kibibyte = std::size_t{1} << 10;
inline constexpr std::size_t mebibyte = std::size_t{1} << 20;
inline constexpr std::size_t gibibyte = std::size_t{1} << 30;
/// Of the processor's caches.
inline constexpr int line_bytes = 64;

template <typename T>
constexpr T ceil_div(T value, std::type_identity_t<T> step) {
  return (value + step - 1) / step;
}
template <typename T>
constexpr T round_up(T value, std::type_identity_t<T> step) {
  return ceil_div(value, step) * step;
}
template <typename T>
constexpr T round_down(T value, std::type_identity_t<T> step) {
  return value / step * step;
}

inline std::int64_t bytes_to_boundary(const void* at, std::size_t alignment) {
  return static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(at) % alignment);
}

/// "KB", "MB", "GB" and "TB" are powers of 1000; "KiB" and a bare "K" and so on are powers of 1024.
/// Case does not matter. A percentage is of `whole_bytes`. Throws InvalidArgument.
std::size_t parse_size(std::string_view text, std::size_t whole_bytes);
std::string format_size(std::size_t size_bytes);

}  // namespace ferrule::detail
