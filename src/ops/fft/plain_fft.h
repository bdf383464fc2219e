// A Fourier transform of neighbouring axes, with no padding and no scaling.
#pragma once

#include "base/fourier.h"
#include "ferrule/array.h"

namespace ferrule::detail {

/// On the default device, along the axes from `first` on that have these lengths as a signal.
/// Several must be the last of `a`, within the limits of FftShape.
Array plain_fft(const Array& a, FftKind kind, int first, const Shape& lengths);

}  // namespace ferrule::detail
