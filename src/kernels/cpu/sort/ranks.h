// Unsigned integers that are in the order of the values that they stand for.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/convert.h"

namespace ferrule::detail::cpu {

template <typename T>
using RankOf = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;

/// In the order of the values, with both zeros alike and NaN last.
template <typename T>
RankOf<T> rank_of(T value) {
  using Rank = RankOf<T>;
  constexpr Rank sign = Rank{1} << (8 * sizeof(Rank) - 1);
  if constexpr (is_half_type<T>) {
    return rank_of(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    const Rank bits = std::bit_cast<Rank>(value + T{0});
    return value != value ? ~Rank{0} : (bits & sign) != 0 ? -bits : bits | sign;
  } else {
    return static_cast<Rank>(value) - static_cast<Rank>(std::numeric_limits<T>::min());
  }
}

}  // namespace ferrule::detail::cpu
