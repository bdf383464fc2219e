// The loops that fused programs are made of. Each does one op on a dense run of elements.
//
// A 16-bit float is computed as float32, so its only loops are those that cast to and from that.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/map_ops.h"
#include "ferrule/dtype.h"

namespace ferrule::detail::cpu {

/// Map loops take a multiple of this many elements, so they have no tails, and every element goes
/// through the same instructions.
inline constexpr std::int64_t granule = 16;
inline constexpr std::size_t granule_bytes = granule * sizeof(std::uint64_t);

struct Source {
  const std::byte* data;
  /// 1, or 0 for a value that is the same everywhere: one granule of it is read again and again.
  std::int64_t stride;
};

/// `out` may be a source that has stride 1 and elements of the same size.
using MapLoop = void (*)(std::byte* out, const Source* sources, std::int64_t count);
/// Reduces each row of a dense matrix of any size to one element.
using ReduceLoop = void (*)(std::byte* out, const std::byte* in, std::int64_t rows,
                            std::int64_t columns);
/// Reduces each column of a few rows, which are `stride` elements apart.
using ColumnReduceLoop = void (*)(std::byte* out, const std::byte* in, std::int64_t rows,
                                  std::int64_t stride, std::int64_t columns);
/// The most rows that it takes. The processor follows only so many streams.
inline constexpr std::int64_t rows_in_place = 8;

/// `operand` is the dtype of the op's last operand. These give null where there is no such loop.
MapLoop vector_map_loop(MapOp op, Dtype operand, Dtype result);
MapLoop plain_map_loop(MapOp op, Dtype operand, Dtype result);
ReduceLoop vector_reduce_loop(ReduceOp op, Dtype dtype);
ReduceLoop plain_reduce_loop(ReduceOp op, Dtype dtype);
ColumnReduceLoop column_reduce_loop(ReduceOp op, Dtype dtype);
/// For float32.
ReduceLoop sum_of_squares_loop();
/// Rounds float32 to the precision of a 16-bit float.
MapLoop rounding_loop(Dtype half);

/// How many float32 the loops take at once.
int vector_lanes();

/// In additions, roughly.
constexpr std::int64_t cost_of(MapOp op) {
  using enum MapOp;
  if (op == Power || op == FloorDivide || op == Remainder) return 30;
  if (op == Arctan2 || op == RandomWord) return 10;
  if (op == Sqrt || op == Rsqrt || op == Divide) return 3;
  return op >= Exp && op <= Sigmoid ? 10 : 1;
}

constexpr MapOp combining_op(ReduceOp op) {
  switch (op) {
    case ReduceOp::Sum: return MapOp::Add;
    case ReduceOp::Product: return MapOp::Multiply;
    case ReduceOp::Max: return MapOp::Maximum;
    case ReduceOp::Min: break;
  }
  return MapOp::Minimum;
}

}  // namespace ferrule::detail::cpu
