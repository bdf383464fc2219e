// The order of a short row, in which an element's place is the count of those that come before it.
#pragma once

#include <array>
#include <cstdint>

namespace ferrule::detail::cpu {

inline constexpr std::int64_t longest_counted = 256;

/// Writes the indices of the first `count` ranks in their stable order.
void order_by_counting(const std::array<std::uint32_t, longest_counted>& ranks, std::int64_t count,
                       std::uint32_t* out);

}  // namespace ferrule::detail::cpu
