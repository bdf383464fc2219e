// What cuDNN's convolutions need done before and after them.
#pragma once

#include "ferrule/gpu/ops.h"
#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/vector.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// A thread takes `Lanes` 16-bit elements of a window, whose width is a multiple of that.
template <int Lanes>
FERRULE_FUNCTION void im2col(Context context, NothingShared&, const uint16* input, uint16* out,
                             const Im2colParameters& sizes) {
  const int64 first = flat_thread_index<int64>(context) * Lanes;
  if (first >= sizes.count) return;
  const uint32 window = uint32(first) / sizes.width;
  const int place = uint32(first) % sizes.width;
  const int start = window % sizes.windows * sizes.step + place - sizes.padding;
  input += int64(window / sizes.windows) * sizes.line;
  Vector<uint16, Lanes> values = {};
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    if (place + i < sizes.run && uint32(start + i) < uint32(sizes.line))
      values.lanes[i] = input[start + i];
  }
  store_vector(out + first, values);
}

/// One element of the forward pass or of the input's gradient, from its own group alone.
template <typename T>
FERRULE_FUNCTION float convolve_at(int index, const T* source, const T* weights,
                                   const GroupedConvolutionParameters& sizes) {
  const int channels = sizes.channels / sizes.groups;
  const int filters = sizes.filters / sizes.groups;
  const bool is_gradient = sizes.is_input_gradient;
  const int own = index % (is_gradient ? sizes.channels : sizes.filters);
  const int group = own / (is_gradient ? channels : filters);
  const int taps = sizes.axes[0].taps * sizes.axes[1].taps * sizes.axes[2].taps;
  float total = 0;
#pragma unroll 1
  for (int tap = 0; tap < taps; ++tap) {
    int rest = index / (is_gradient ? sizes.channels : sizes.filters);
    int64 pixel = 0;
    int64 pixels = 1;
    bool is_inside = true;
    for (int i = 2, rest_of_tap = tap; i >= 0; rest_of_tap /= sizes.axes[i--].taps) {
      const WindowAxis axis = sizes.axes[i];
      const int own_size = is_gradient ? axis.input : axis.output;
      const int source_size = is_gradient ? axis.output : axis.input;
      const int64 shift = rest_of_tap % axis.taps * axis.dilation - axis.padding;
      int64 place = is_gradient ? rest % own_size - shift : rest % own_size * axis.stride + shift;
      if (is_gradient) place = place % axis.stride == 0 ? place / axis.stride : -1;
      is_inside &= place >= 0 && place < source_size;
      pixel += place * pixels;
      pixels *= source_size;
      rest /= own_size;
    }
    pixel += rest * pixels;
    const int depth = is_gradient ? filters : channels;
    for (int j = 0; is_inside && j < depth; ++j) {
      const int filter = is_gradient ? group * filters + j : own;
      const int channel = is_gradient ? own % channels : j;
      total = math::fma(widen(source[(pixel * sizes.groups + group) * depth + j]),
                        widen(weights[(filter * taps + tap) * channels + channel]), total);
    }
  }
  return total;
}

/// The library merges small groups for the tensor cores, with zeros as the weights between them,
/// and those carry a NaN or an infinity into other groups as a NaN. So each NaN is computed again.
template <typename T>
FERRULE_FUNCTION void repair_groups(Context context, NothingShared&, const T* source,
                                    const T* weights, T* out,
                                    const GroupedConvolutionParameters& sizes) {
  const int64 first = flat_thread_index<int64>(context) * 8;
  const int count = smaller<int64>(sizes.count - first, 8);
  const auto values =
      count == 8 ? load_vector<8>(out + first) : load_lanes<8>(out + first, 0, 1, count);
  uint32 nans = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) nans |= uint32(values.wide(i) != values.wide(i)) << i;
#pragma unroll 1
  for (int index = first; nans != 0; ++index, nans >>= 1) {
    if (nans & 1) out[index] = narrow<T>(convolve_at(index, source, weights, sizes));
  }
}

}  // namespace ferrule::shader
