// Which sizes of a function's inputs a caller may choose.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "ferrule/transforms.h"

namespace ferrule::detail {

/// That of the example, plus a multiple of `step`.
struct FreeSize {
  std::vector<std::pair<std::size_t, std::size_t>> axes;  ///< Each an input, and an axis of it.
  std::int64_t example = 0;
  std::int64_t step = 1;   ///< Negative if the function refuses larger sizes.
  std::int64_t least = 0;  ///< Below it, the function was seen to take another branch.
};

/// By tracing the function at other sizes, to see which it refuses.
std::vector<FreeSize> find_free_sizes(const Function& function, const Arrays& examples);

/// None if the function refuses these values of the free sizes.
std::optional<TracedFunction> trace_at(const Function& function, const Arrays& examples,
                                       const std::vector<FreeSize>& free_sizes,
                                       const std::vector<std::int64_t>& values);

}  // namespace ferrule::detail
