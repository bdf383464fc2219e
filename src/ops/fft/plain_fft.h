// The Composite of a Fourier transform.
#pragma once

#include "base/fourier.h"
#include "ferrule/array.h"

namespace ferrule::detail {

/// Along the axes from `first` on, for a signal of those lengths. `a` is complex64 or, but for a
/// RealInverse, float32. It has those sizes or its spectrum's, and may be shorter along the last.
Array plain_fft(const Array& a, FftKind kind, int first, const Shape& lengths, float scale = 1);

/// Whether the input of such a node is as `FftLayout::is_plain` says.
bool is_plain_input(const Array& input, const FftShape& shape);

/// How many elements a whole input has along the last of the transformed axes.
constexpr std::int64_t input_length(const FftShape& shape) {
  const std::int64_t length = shape.lengths[shape.rank - 1];
  return shape.kind == FftKind::RealInverse ? length / 2 + 1 : length;
}

}  // namespace ferrule::detail
