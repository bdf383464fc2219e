// Rotary position embedding.
#pragma once

#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/vector.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// A thread takes an item of a row: a pair to turn or, past those, a feature to copy. The walk is
/// over (item, position, head, batch).
struct RopeLaunch {
  enum : int { input, out, position, operands };

  RopeParameters rotation;
  Walk<int64, operands, 4> items;
};

template <typename T>
FERRULE_FUNCTION void rope(Context context, FERRULE_SHARED NothingShared&,
                           FERRULE_DEVICE const T* input, FERRULE_DEVICE const float* frequencies,
                           FERRULE_DEVICE T* out, FERRULE_CONSTANT RopeLaunch& launch) {
  FERRULE_CONSTANT RopeParameters& rotation = launch.rotation;
  const int64 point = flat_thread_index<int64>(context);
  if (point >= launch.items.count) return;
  Offsets<int64, RopeLaunch::operands> at = {};
  const int64 item = launch.items.move(at, point);
  input += at.of[RopeLaunch::input];
  out += at.of[RopeLaunch::out];
  if (item >= rotation.pairs) {
    out[rotation.pairs + item] = input[rotation.pairs + item];
    return;
  }
  const int64 first = rotation.interleaved ? 2 * item : item;
  const int64 second = first + (rotation.interleaved ? 1 : rotation.pairs);
  const float x = widen(input[first]);
  const float y = widen(input[second]);
  const float inverse_frequency =
      rotation.has_frequencies
          ? 1 / frequencies[item]
          : math::exp(-float(item) * (rotation.log_base / float(rotation.pairs)));
  const float angle =
      float(rotation.offset + at.of[RopeLaunch::position]) * rotation.scale * inverse_frequency;
  const float cosine = math::cos(angle);
  const float sine = math::sin(angle);
  out[first] = narrow<T>(x * cosine - y * sine);
  out[second] = narrow<T>(x * sine + y * cosine);
}

}  // namespace ferrule::shader
