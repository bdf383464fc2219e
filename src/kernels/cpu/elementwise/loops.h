// The loops that fused programs are made of. Each does one op on a dense run of elements.
//
// A 16-bit float is computed as float32, so its only loops are those that cast to and from that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "base/map_ops.h"
#include "kernels/cpu/simd/dispatch.h"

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
/// Reduces each column of some rows, which are `stride` elements apart. If it `adds`, what `out`
/// has counts too.
using ColumnReduceLoop = void (*)(std::byte* out, bool adds, const std::byte* in, std::int64_t rows,
                                  std::int64_t stride, std::int64_t columns);
/// The most rows that it should take from memory. The processor follows only so many runs.
inline constexpr std::int64_t rows_in_place = 8;

struct ReduceLoops {
  ReduceLoop rows = nullptr;
  ColumnReduceLoop columns = nullptr;
};

/// `operand` is the dtype of the op's last operand. These give the vector loop if there is one, and
/// otherwise the plain one. They throw for a dtype that the op does not take.
MapLoop map_loop(MapOp op, Dtype operand, Dtype result);
ReduceLoops reduce_loops(ReduceOp op, Dtype dtype);
/// These give null where there is no such loop.
extern Dispatched<MapLoop(MapOp op, Dtype operand, Dtype result)> vector_map_loop;
extern Dispatched<ReduceLoops(ReduceOp op, Dtype dtype)> vector_reduce_loops;
/// These sum the squares of float32, in that or in float64.
extern Dispatched<ReduceLoops(Dtype sum)> loops_of_squares;
/// Rounds float32 to the precision of a 16-bit float.
extern Dispatched<MapLoop(Dtype half)> rounding_loop;
/// How many float32 the loops take at once.
extern Dispatched<int()> vector_lanes;

/// Calls `visit.template operator()<op>()`, which is instantiated for each row of the table.
template <typename Visit>
auto visit_op(MapOp op, const Visit& visit) {
  return [&]<std::size_t... Row>(std::index_sequence<Row...>) {
    decltype(visit.template operator()<MapOp::Add>()) result{};
    ((result = op == MapOp{Row} ? visit.template operator()<MapOp{Row}>() : result), ...);
    return result;
  }
  (std::make_index_sequence<map_ops.size()>());
}

/// In additions, roughly.
constexpr std::int64_t cost_of(MapOp op) {
  using enum MapOp;
  if (op == Power || op == FloorDivide || op == Remainder) return 30;
  if (op == Sqrt || op == Rsqrt || op == Divide) return 3;
  return op == RandomWord || row_of(op).dtype_rule == DtypeRule::PromoteToFloat ? 10 : 1;
}

constexpr MapOp combining_op(ReduceOp op) {
  constexpr std::array ops{MapOp::Add, MapOp::Multiply, MapOp::Maximum, MapOp::Minimum};
  return ops[static_cast<std::size_t>(op)];
}

}  // namespace ferrule::detail::cpu
