// The launch of a rotary embedding.
#pragma once

#include <cstdint>
#include <optional>

#include "ferrule/dtype.h"
#include "kernels/launches/operand.h"

namespace ferrule::detail {

/// Rotary embedding of float32, float16 or bfloat16, computed in float32 and rounded once. Pair i
/// of the row at `position` turns by float(offset + position) * scale * inverse_frequency[i], where
/// that is 1 / frequencies[i], or exp(-i * log(base) / (rotated / 2)). Features past `rotated` are
/// copied.
struct RopeLaunch {
  Dtype dtype = Dtype::Float32;
  Shape shape;    ///< (batch, heads, positions, features).
  Operand input;  ///< The last stride is 1.
  std::int64_t rotated = 0;
  bool interleaved = false;  ///< Pairs are (2i, 2i + 1), and otherwise (i, i + rotated / 2).
  float base = 0;
  float scale = 1;
  std::int64_t offset = 0;
  std::optional<Location> frequencies;  ///< Dense float32.
  Location out;

  /// They are added to `offset`.
  struct Offsets {
    Location data;
    Dtype dtype;        ///< int32 or int64.
    std::int64_t step;  ///< From one item of the batch to the next.
  };
  std::optional<Offsets> offsets = {};
};

}  // namespace ferrule::detail
