// The im2col matrix of a convolution's input, as a source that no memory holds. See Note [Sources].
#pragma once

#include "ferrule/gpu/vector.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// A line is an output's pixel, and has its taps' channels. Spatial axes go from the last.
struct Patches {
  Walk<int32, 1, 3> pixels;  ///< With the convolution's strides. What they leave is the batch.
  Walk<int32, 1, 4> taps;    ///< The channels come first. With the dilations.
  int32 paddings[3];
  int32 sizes[3];  ///< Of the input.
};

/// For the last `Rank` spatial axes. If `Whole`, a chunk lies within one pixel's channels.
template <typename T, int Lanes, bool Whole, int Rank>
struct PatchSource {
  using Element = T;
  using Held = Vector<T, Lanes>;
  enum : int { lanes = Lanes };

  FERRULE_DEVICE const T* data;
  FERRULE_CONSTANT Patches* patches;

  FERRULE_FUNCTION Held fetch(int64, int64 line, int64 position, int count) const {
    Held held = {};
#pragma unroll
    for (int lane = 0; lane < (Whole ? 1 : Lanes); ++lane) {
      const int32 offset = offset_of(int32(line), int32(position) + lane);
      if (lane >= count || offset < 0) continue;
      if constexpr (Whole) {
        held = load_vector<Lanes>(data + offset);
      } else {
        held.set(lane, T(data[offset]));
      }
    }
    return held;
  }
  FERRULE_FUNCTION Held finish(Context, Held held, int) const { return held; }

 private:
  /// Negative in the padding.
  FERRULE_FUNCTION int32 offset_of(int32 pixel, int32 tap) const {
    const int32 channel = patches->taps.axes[0].take(tap);
    uint32 places[Rank];
    bool is_inside = true;
#pragma unroll
    for (int i = 0; i < Rank; ++i) {
      places[i] =
          uint32(patches->pixels.axes[i].take(pixel)) * patches->pixels.axes[i].strides[0] +
          uint32(patches->taps.axes[i + 1].take(tap)) * patches->taps.axes[i + 1].strides[0] -
          patches->paddings[i];
      is_inside = is_inside && places[i] < uint32(patches->sizes[i]);
    }
    uint32 offset = pixel;
#pragma unroll
    for (int i = Rank - 1; i >= 0; --i) offset = offset * patches->sizes[i] + places[i];
    return is_inside ? int32(offset * patches->taps.axes[0].size + channel) : -1;
  }
};

}  // namespace ferrule::shader
