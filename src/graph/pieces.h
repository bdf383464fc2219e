// How finely a kernel may read padded and concatenated arrays. See Note [Piecewise loads].
#pragma once

#include <cstddef>

namespace ferrule::detail {

/// Enough for a stencil in three dimensions.
inline constexpr std::size_t most_cells = 32;

}  // namespace ferrule::detail
