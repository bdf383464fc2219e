// The convolution in which each channel has a filter of its own.
#pragma once

#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/vector.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// A thread takes a few channels of a run of outputs, which share its loads of the weights. The
/// walk is over (channels, run, row, layer, image), and its operands are those positions.
struct DepthwiseLaunch {
  enum : int { channel, column, row, layer, image, operands };

  int64 channels;
  WindowAxis axes[3];
  Walk<int32, operands, 8> threads;
};

template <int Lanes, typename T>
FERRULE_FUNCTION Vector<T, Lanes> load_channels(FERRULE_DEVICE const T* address) {
  if constexpr (Lanes == 1) {
    return load_lanes<1>(address, 0, 1, 1);
  } else {
    return load_vector<Lanes>(address);
  }
}

template <int Lanes, typename T>
FERRULE_FUNCTION void convolve_depthwise(Context context, FERRULE_SHARED NothingShared&,
                                         FERRULE_DEVICE const T* input,
                                         FERRULE_DEVICE const T* weights, FERRULE_DEVICE T* out,
                                         FERRULE_CONSTANT DepthwiseLaunch& launch) {
  const int64 point = flat_thread_index<int64>(context);
  if (point >= launch.threads.count) return;
  Offsets<int32, DepthwiseLaunch::operands> at = {};
  launch.threads.move(at, int32(point));
  const WindowAxis layers = launch.axes[0];
  const WindowAxis rows = launch.axes[1];
  const WindowAxis columns = launch.axes[2];
  const int channel = at.of[DepthwiseLaunch::channel];
  const int first = at.of[DepthwiseLaunch::column];
  const int64 image = at.of[DepthwiseLaunch::image];
  const int64 taps = int64(layers.taps) * rows.taps * columns.taps;

  Vector<Wide<T>, Lanes> sums[depthwise_run] = {};
  for (int d = 0; d < layers.taps; ++d) {
    const int layer =
        at.of[DepthwiseLaunch::layer] * layers.stride + d * layers.dilation - layers.padding;
    for (int r = 0; r < rows.taps && layer >= 0 && layer < layers.input; ++r) {
      const int row = at.of[DepthwiseLaunch::row] * rows.stride + r * rows.dilation - rows.padding;
      if (row < 0 || row >= rows.input) continue;
      FERRULE_DEVICE const T* line =
          input +
          ((image * layers.input + layer) * rows.input + row) * columns.input * launch.channels +
          channel;
      for (int c = 0; c < columns.taps; ++c) {
        const Vector<T, Lanes> factors = load_lanes<Lanes>(
            weights, ((int64(d) * rows.taps + r) * columns.taps + c) + channel * taps, taps, Lanes);
#pragma unroll
        for (int i = 0; i < depthwise_run; ++i) {
          const int column = (first + i) * columns.stride + c * columns.dilation - columns.padding;
          if (column < 0 || column >= columns.input) continue;
          const Vector<T, Lanes> values = load_channels<Lanes>(line + column * launch.channels);
#pragma unroll
          for (int lane = 0; lane < Lanes; ++lane)
            sums[i].lanes[lane] =
                math::fma(values.wide(lane), factors.wide(lane), sums[i].lanes[lane]);
        }
      }
    }
  }
  const int64 row = (image * layers.output + at.of[DepthwiseLaunch::layer]) * rows.output +
                    at.of[DepthwiseLaunch::row];
  out += (row * columns.output + first) * launch.channels + channel;
#pragma unroll
  for (int i = 0; i < depthwise_run; ++i) {
    if (first + i >= columns.output) break;
    if constexpr (Lanes == 1) {
      out[i * launch.channels] = narrow<T>(sums[i].lanes[0]);
    } else {
      store_vector<Lanes>(out + i * launch.channels, narrow<T, Lanes>(sums[i]));
    }
  }
}

}  // namespace ferrule::shader
