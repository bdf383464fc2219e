// Rotary position embedding.
#pragma once

#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/vector.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// A thread takes an item of a row in a few heads: a pair to turn or, past those, a feature to
/// copy. The walk is over (item, position, heads, batch).
struct RopeLaunch {
  enum : int { input, out, position, offset, operands };

  RopeParameters rotation;
  Walk<int64, operands, 4> items;
};

struct Turn {
  float cosine;
  float sine;
};

FERRULE_FUNCTION Turn turn_at(FERRULE_CONSTANT RopeParameters& rotation, int64 position,
                              float inverse_frequency) {
  const float angle = float(rotation.offset + position) * rotation.scale * inverse_frequency;
  return {math::cos(angle), math::sin(angle)};
}

FERRULE_FUNCTION float speed_of(FERRULE_CONSTANT RopeParameters& rotation, int64 pair) {
  return math::exp(-float(pair) * (rotation.log_base / float(rotation.pairs)));
}

/// All that a thread can know before it reads a buffer.
struct RopeItem {
  Offsets<int64, RopeLaunch::operands> at;
  int64 index;  ///< -1 for a thread that has none.
  Turn turn;    ///< Unless frequencies or offsets are given.
};

FERRULE_FUNCTION RopeItem rope_item(Context context, FERRULE_CONSTANT RopeLaunch& launch) {
  FERRULE_CONSTANT RopeParameters& rotation = launch.rotation;
  const int64 point = flat_thread_index<int64>(context);
  RopeItem item = {{}, -1, {}};
  if (point >= launch.items.count) return item;
  item.index = launch.items.move(item.at, point);
  if (item.index < rotation.pairs && !rotation.has_frequencies && rotation.offset_bytes == 0)
    item.turn = turn_at(rotation, item.at.of[RopeLaunch::position], speed_of(rotation, item.index));
  return item;
}

template <typename T>
FERRULE_FUNCTION void rope(FERRULE_SHARED NothingShared&, FERRULE_DEVICE const T* input,
                           FERRULE_DEVICE const float* frequencies,
                           FERRULE_DEVICE const int32* offsets, FERRULE_DEVICE T* out,
                           FERRULE_CONSTANT RopeParameters& rotation, RopeItem item) {
  if (item.index < 0) return;
  input += item.at.of[RopeLaunch::input];
  out += item.at.of[RopeLaunch::out];
  if (item.index >= rotation.pairs) {
    const int64 feature = rotation.pairs + item.index;
    for (int head = 0; head < rotation.heads; ++head)
      out[head * rotation.out_step + feature] = input[head * rotation.input_step + feature];
    return;
  }
  const int64 first = rotation.interleaved ? 2 * item.index : item.index;
  const int64 second = first + (rotation.interleaved ? 1 : rotation.pairs);
  T pairs[RopeParameters::most_heads][2];
#pragma unroll
  for (int head = 0; head < RopeParameters::most_heads; ++head) {
    if (head == rotation.heads) break;
    pairs[head][0] = input[head * rotation.input_step + first];
    pairs[head][1] = input[head * rotation.input_step + second];
  }
  if (rotation.has_frequencies || rotation.offset_bytes != 0) {
    int64 position = item.at.of[RopeLaunch::position];
    const int64 own = item.at.of[RopeLaunch::offset];
    if (rotation.offset_bytes == 4) position += offsets[own];
    if (rotation.offset_bytes == 8)
      position += reinterpret_cast<FERRULE_DEVICE const int64*>(offsets)[own];
    item.turn = turn_at(
        rotation, position,
        rotation.has_frequencies ? 1 / frequencies[item.index] : speed_of(rotation, item.index));
  }
#pragma unroll
  for (int head = 0; head < RopeParameters::most_heads; ++head) {
    if (head == rotation.heads) break;
    const float x = widen(pairs[head][0]);
    const float y = widen(pairs[head][1]);
    out[head * rotation.out_step + first] = narrow<T>(x * item.turn.cosine - y * item.turn.sine);
    out[head * rotation.out_step + second] = narrow<T>(x * item.turn.sine + y * item.turn.cosine);
  }
}

}  // namespace ferrule::shader
