// A Fourier transform's launch.
#pragma once

#include <bit>
#include <cstdint>

#include "base/fourier.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// What surrounds a transform: how its input lies, and the scale of its result.
struct FftLayout {
  /// Dense, aligned to 16, with no zeros to follow it, and of its kind's own dtype.
  bool is_plain = true;
  bool is_real = false;  ///< A complex kind may have an input of float32 too.
  float scale = 1;
  // The rest are for a rank of 1. The input is (outer / frames, frames, given, inner).
  std::int64_t frames = 1;
  std::int64_t given = 1;
  // The strides of those axes.
  std::int64_t batch = 0;
  std::int64_t frame = 0;
  std::int64_t point = 1;
  std::int64_t inner = 1;
};

struct FftLaunch {
  FftShape shape;
  FftLayout layout;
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
