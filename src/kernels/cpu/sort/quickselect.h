// The steps of a selection among 32-bit keys, in vectors.
#pragma once

#include <cstdint>

#include "base/selection_shape.h"
#include "kernels/cpu/sort/quicksort.h"

namespace ferrule::detail::cpu {

/// As `write_keys`, with both zeros alike. It takes 16-bit floats too.
extern Dispatched<void(Dtype dtype, const void* numbers, std::int64_t count, Key* keys)>
    write_stable_keys;

/// Writes a row's indices at the places that the shape's result has, in the order of a partition.
/// `spare` has room for two rows.
extern Dispatched<void(const SelectionShape& shape, const Key* keys, Key* spare,
                       std::uint32_t* out)>
    select_keys;

/// Gives the elements of a row their places in a partition, in the order of their indices.
class Placer {
 public:
  /// Of those that equal the one at `kth`, `quota` come before it.
  Placer(const SelectionShape& shape, std::int64_t quota, std::uint32_t* out)
      : low(shape.first() == 0 && shape.count() > 1 ? out : nullptr),
        high(shape.end() > shape.kth + 1 ? out + (shape.kth - shape.first() + 1) : nullptr),
        own_(out + (shape.kth - shape.first())),
        quota_(quota) {}

  template <typename Rank>
  void place(Rank rank, Rank threshold, std::int64_t index) {
    const std::int64_t side = rank == threshold ? -quota_-- : rank < threshold ? -1 : 1;
    std::uint32_t*& next = side < 0 ? low : side > 0 ? high : own_;
    if (next != nullptr) *next++ = static_cast<std::uint32_t>(index);
  }

  // The next place on each side, or null if the result does not have that side.
  std::uint32_t* low;
  std::uint32_t* high;

 private:
  std::uint32_t* own_;
  std::int64_t quota_;
};

}  // namespace ferrule::detail::cpu
