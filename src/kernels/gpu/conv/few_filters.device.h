// A convolution with too few filters for a matmul's tiles.
#pragma once

#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/vector.h"

namespace ferrule::shader {

/// Where an output pixel's window starts in the input.
struct WindowCorner {
  int image;
  int at[3];
};

FERRULE_FUNCTION WindowCorner corner_of(uint32 pixel,
                                        FERRULE_CONSTANT GroupedConvolutionParameters& sizes) {
  WindowCorner corner;
#pragma unroll
  for (int i = 2; i >= 0; pixel /= sizes.axes[i--].output)
    corner.at[i] = int(pixel % sizes.axes[i].output) * sizes.axes[i].stride - sizes.axes[i].padding;
  corner.image = pixel;
  return corner;
}

template <int Lanes, typename T>
FERRULE_FUNCTION Vector<T, Lanes> load_channels(FERRULE_DEVICE const T* address) {
  if constexpr (Lanes == 1) {
    return load_lanes<1>(address, 0, 1, 1);
  } else {
    return load_vector<Lanes>(address);
  }
}

/// `team` threads share a pixel's channels, `Lanes` at a time. Each has `Pixels` pixels, for which
/// it loads the weights once. `sizes.count` is that of the pixels.
template <int Filters, int Pixels, int Lanes, typename T>
FERRULE_FUNCTION void convolve_few_filters(Context context, FERRULE_DEVICE const T* input,
                                           FERRULE_DEVICE const T* weights, FERRULE_DEVICE T* out,
                                           FERRULE_CONSTANT GroupedConvolutionParameters& sizes,
                                           int team) {
  const int teams = context.group_size().x / team;
  const int member = context.thread_index().x % team;
  const uint32 first = context.group_index().x * teams * Pixels + context.thread_index().x / team;
  const int taps = sizes.axes[0].taps * sizes.axes[1].taps * sizes.axes[2].taps;
  WindowCorner corners[Pixels];
#pragma unroll
  for (int p = 0; p < Pixels; ++p)
    corners[p] = corner_of(smaller<uint32>(first + p * teams, sizes.count - 1), sizes);
  Wide<T> totals[Pixels][Filters] = {};
  for (int line = 0; line < sizes.axes[0].taps * sizes.axes[1].taps; ++line) {
    // Of the input's row under this line of taps. Nothing of one in the padding is inside.
    int starts[Pixels];
    uint32 widths[Pixels];
#pragma unroll
    for (int p = 0; p < Pixels; ++p) {
      const uint32 z = corners[p].at[0] + line / sizes.axes[1].taps * sizes.axes[0].dilation;
      const uint32 y = corners[p].at[1] + line % sizes.axes[1].taps * sizes.axes[1].dilation;
      starts[p] = ((corners[p].image * sizes.axes[0].input + z) * sizes.axes[1].input + y) *
                  sizes.axes[2].input;
      widths[p] = z < uint32(sizes.axes[0].input) && y < uint32(sizes.axes[1].input)
                      ? sizes.axes[2].input
                      : 0;
    }
    for (int c = member * Lanes; c < sizes.channels; c += team * Lanes) {
      for (int tap = 0; tap < sizes.axes[2].taps; ++tap) {
        Vector<T, Lanes> w[Filters];
#pragma unroll
        for (int f = 0; f < Filters; ++f)
          w[f] = load_channels<Lanes>(
              weights + (f * taps + line * sizes.axes[2].taps + tap) * sizes.channels + c);
#pragma unroll
        for (int p = 0; p < Pixels; ++p) {
          const uint32 x = corners[p].at[2] + tap * sizes.axes[2].dilation;
          Vector<T, Lanes> values = {};
          if (x < widths[p])
            values = load_channels<Lanes>(input + (starts[p] + int(x)) * sizes.channels + c);
#pragma unroll
          for (int i = 0; i < Filters * Lanes; ++i)
            totals[p][i / Lanes] = math::fma(values.wide(i % Lanes), w[i / Lanes].wide(i % Lanes),
                                             totals[p][i / Lanes]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < Pixels * Filters; ++i) {
    Wide<T> total = totals[i / Filters][i % Filters];
    for (int mask = 1; mask < team; mask *= 2) total += context.shuffle_xor(total, mask);
    const uint32 pixel = first + i / Filters * teams;
    if (member == 0 && pixel < uint32(sizes.count))
      out[pixel * Filters + i % Filters] = narrow<T>(total);
  }
}

}  // namespace ferrule::shader
