// The order of a short row, in which an element's place is the count of those that come before it.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd/dispatch.h"

namespace ferrule::detail::cpu {

inline constexpr std::int64_t longest_counted = 256;

/// Writes the indices of the first `count` ranks in their stable order. It may read
/// `longest_counted` of them.
extern Dispatched<void(const std::uint32_t* ranks, std::int64_t count, std::uint32_t* out)>
    order_by_counting;

}  // namespace ferrule::detail::cpu
