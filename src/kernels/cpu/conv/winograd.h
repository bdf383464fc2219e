// Convolutions of 3 by 3 taps with 16 multiplications for 4 pixels, in place of 36.
//
// This is Winograd's F(2x2, 3x3), after Lavin and Gray, "Fast Algorithms for Convolutional Neural
// Networks" (2016). A *tile* is 2 by 2 output pixels. The 4 by 4 inputs that it reads and each
// filter are transformed into 16 *terms*, each term is a GEMM over the channels, and the 16
// results add up to the tile. Larger tiles would save more, but only this one has no factors
// besides 1 and 1/2, and so is as accurate as the direct sum. An output's terms hold only
// the pixels of its own window, so no other pixel, however large, changes a bit of it.
#pragma once

#include "kernels/cpu/conv/im2col.h"

namespace ferrule::detail::cpu {

inline std::int64_t tiles_along(std::int64_t pixels) { return ceil_div(pixels, 2); }

/// The tiles from `begin` to `end`, for one block of columns of one group.
struct TileTask {
  /// It takes so many columns, and so many channels at a time. Their terms stay in the second-level
  /// cache.
  static constexpr std::int64_t block = 64;

  const Im2colPlan& plan;
  const Phase& phase;
  const float* image;  ///< All three start at the group and the first column.
  const float* weights;
  float* out;
  std::int64_t columns;
  std::int64_t begin;
  std::int64_t end;
};

/// For the forward pass and the input's gradient. It depends on sizes alone.
bool suits_winograd(const Im2colPlan& plan);

/// False if a result is not finite. The direct sum must then replace them all, as the differences
/// taken here make NaN of an infinity.
bool convolve_by_winograd(const Im2colPlan& plan, const float* image, const float* weights,
                          float* out);

}  // namespace ferrule::detail::cpu
