// The steps of a quicksort of 32-bit numbers in vectors. It moves them between two arrays.
#pragma once

#include <cstdint>

#include "ferrule/dtype.h"
#include "kernels/cpu/simd/dispatch.h"

namespace ferrule::detail::cpu {

/// A signed integer that is in the order of the number that it stands for. Negative zero comes
/// before zero, and every NaN has the last key.
using Key = std::int32_t;

/// Keys that belong together in the result.
struct KeyRange {
  Key* keys;
  Key* spare;
  Key* result;  ///< One of those two.
  std::int64_t count;
};

/// Of float32, int32 or uint32.
extern Dispatched<void(Dtype dtype, const void* numbers, std::int64_t count, Key* keys)> write_keys;
/// Moves the keys to the spare array, with those that are at most `pivot` first. Gives their count.
extern Dispatched<std::int64_t(const KeyRange& range, Key pivot)> partition_keys;
/// Leaves the numbers in the result.
extern Dispatched<void(Dtype dtype, const KeyRange& range)> sort_keys;

}  // namespace ferrule::detail::cpu
