// The steps of a quicksort of 32-bit numbers in vectors. It moves them between two arrays.
#pragma once

#include <cstdint>

#include "ferrule/dtype.h"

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
void write_keys(Dtype dtype, const void* numbers, std::int64_t count, Key* keys);
/// Moves the keys to the spare array, with those that are at most `pivot` first. Gives their count.
std::int64_t partition_keys(const KeyRange& range, Key pivot);
/// Leaves the numbers in the result.
void sort_keys(Dtype dtype, const KeyRange& range);

}  // namespace ferrule::detail::cpu
