// A Fourier transform's launch.
#pragma once

#include <bit>
#include <cstdint>

#include "base/fourier.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// Where the input's elements lie.
struct FftLayout {};

struct FftLaunch {
  FftShape shape;
  Location input;
  Location out;

  [[nodiscard]] Work work() const {
    const std::uint64_t points =
        shape.outer * shape.points() * shape.inner / (is_real(shape.kind) ? 2 : 1);
    return {16 * points,
            5 * points * std::bit_width(static_cast<std::uint64_t>(shape.points() - 1))};
  }
};

}  // namespace ferrule::detail
