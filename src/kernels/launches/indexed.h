// The launch of a gather or a scatter.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "base/map_ops.h"
#include "kernels/launches/operand.h"

namespace ferrule::detail {

/// Indices into one axis of a table. A negative index counts from the end.
struct IndexOperand {
  Operand values;
  Dtype dtype = Dtype::Int32;  ///< int32, uint32 or int64.
  std::int64_t axis_size = 0;
  std::int64_t axis_stride = 0;
};

inline constexpr std::size_t max_index_operands = 16;

/// At each point p of the domain, the table's element is at
///     dot(p, table.strides) + sum over indices of values[p] * axis_stride.
/// A gather copies it to `items[p]`, with indices clamped. A scatter overwrites it with `items[p]`,
/// and skips a point with an index out of range; where points collide, any one wins. With
/// `combine` every point counts, and on a GPU floats meet in no fixed order.
struct IndexedLaunch {
  struct Combination {
    ReduceOp op;
    Dtype dtype;  ///< Of 4 or 8 bytes.
  };

  std::size_t element_bytes = 0;
  Shape shape;  ///< At least one axis; merged where possible.
  Operand table;
  Operand items;
  std::span<const IndexOperand> indices;
  std::optional<Combination> combine = {};
  bool is_distinct = false;  ///< No two points of a scatter reach one element.
  /// Unless it is 0, a gather gives this for an index out of range: an element, repeated to 64
  /// bits.
  std::uint64_t fill = 0;
  /// If it has a buffer: an int64 for each of `indices`, which gets any of its values that is out
  /// of range, and is otherwise not touched.
  Location faults = {};
};

/// As `IndexedLaunch::fill`, for a floating or complex dtype.
constexpr std::uint64_t repeated_nan(Dtype dtype) {
  switch (dtype) {
    case Dtype::Float16: return 0x7e00'7e00'7e00'7e00;
    case Dtype::BFloat16: return 0x7fc0'7fc0'7fc0'7fc0;
    case Dtype::Float64: return 0x7ff8'0000'0000'0000;
    default: return 0x7fc0'0000'7fc0'0000;
  }
}

}  // namespace ferrule::detail
