// A loop for every op and dtype, for the baseline processor.
#include <algorithm>
#include <array>
#include <cstring>

#include "ferrule/error.h"
#include "kernels/cpu/elementwise/granule_loops.h"
#include "kernels/cpu/elementwise/wide_loops.h"

namespace ferrule::detail::cpu {
namespace {

/// Halves a long run, so that rounding errors grow with the logarithm of its length.
template <MapOp op, typename T>
T reduce_run(const std::byte* in, std::int64_t count) {
  if (count > 32 * granule) {
    const std::int64_t half = count / (2 * granule) * granule;
    return scalar::apply<op>(reduce_run<op, T>(in, half),
                             reduce_run<op, T>(in + half * sizeof(T), count - half));
  }
  T total = element<T>(in, 0);
  std::int64_t i = 1;
  if (count >= 2 * granule) {
    std::array<T, granule> sums;
    for (int lane = 0; lane < granule; ++lane) sums[lane] = element<T>(in, lane);
    for (i = granule; i + granule <= count; i += granule) {
      for (int lane = 0; lane < granule; ++lane) {
        sums[lane] = scalar::apply<op>(sums[lane], element<T>(in, i + lane));
      }
    }
    total = sums[0];
    for (int lane = 1; lane < granule; ++lane) total = scalar::apply<op>(total, sums[lane]);
  }
  for (; i < count; ++i) total = scalar::apply<op>(total, element<T>(in, i));
  return total;
}

template <MapOp op, typename T>
void reduce_loop(std::byte* out, const std::byte* in, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; ++row) {
    const T total = reduce_run<op, T>(in + row * columns * sizeof(T), columns);
    std::memcpy(out + row * sizeof(T), &total, sizeof(T));
  }
}

template <typename From>
MapLoop cast_loop_from(Dtype to) {
  return visit_dtype(to, []<typename To>(std::type_identity<To>) -> MapLoop {
    if constexpr (is_half_type<From> || is_half_type<To> || std::is_same_v<From, To>) {
      return nullptr;
    } else if constexpr (std::is_integral_v<From> && std::is_integral_v<To>) {
      return &cast_loop<decltype(shared_type<MapOp::Add, To>()), From>;
    } else {
      return &cast_loop<To, From>;
    }
  });
}

template <MapOp op>
MapLoop map_loop_of(Dtype operand, [[maybe_unused]] Dtype result) {
  return visit_dtype(operand, [&]<typename T>(std::type_identity<T>) -> MapLoop {
    if constexpr (op == MapOp::Cast) {
      return cast_loop_from<T>(result);
    } else if constexpr (is_half_type<T> || !accepts(op, dtype_of<T>()) ||
                         op == MapOp::RandomWord) {
      return nullptr;
    } else {
      return &plain_loop<op, decltype(shared_type<op, T>())>;
    }
  });
}

template <ReduceOp reduction>
ReduceLoop reduce_loop_of(Dtype dtype) {
  return visit_dtype(dtype, []<typename T>(std::type_identity<T>) -> ReduceLoop {
    constexpr MapOp op = combining_op(reduction);
    constexpr bool arithmetic = reduction == ReduceOp::Sum || reduction == ReduceOp::Product;
    if constexpr (is_half_type<T> || !accepts(op, dtype_of<T>()) || (arithmetic && sizeof(T) < 4)) {
      return nullptr;
    } else {
      return &reduce_loop<op, decltype(shared_type<op, T>())>;
    }
  });
}

[[noreturn]] void refuse_dtype(std::string_view op, Dtype dtype) {
  throw InvalidArgument("The CPU has no " + std::string(op) + " for " +
                        std::string(name_of(dtype)) + ".");
}

}  // namespace

MapLoop map_loop(MapOp op, Dtype operand, Dtype result) {
  if (operand == Dtype::Bool && op == MapOp::Select) operand = result = Dtype::UInt8;
  if (operand == Dtype::Bool && (op == MapOp::Maximum || op == MapOp::Minimum))
    op = op == MapOp::Maximum ? MapOp::BitwiseOr : MapOp::BitwiseAnd;
  if (const MapLoop loop = vector_map_loop(op, operand, result)) return loop;
  if (const MapLoop loop = wide_map_loop(op, operand, result)) return loop;
  const MapLoop loop =
      visit_op(op, [&]<MapOp each>() { return map_loop_of<each>(operand, result); });
  if (loop == nullptr) refuse_dtype(row_of(op).name, operand);
  return loop;
}

ReduceLoops reduce_loops(ReduceOp op, Dtype dtype) {
  ReduceLoops loops = vector_reduce_loops(op, dtype);
  using enum ReduceOp;
  constexpr std::array by_op{reduce_loop_of<Sum>, reduce_loop_of<Product>, reduce_loop_of<Max>,
                             reduce_loop_of<Min>};
  if (loops.rows == nullptr) loops.rows = by_op[static_cast<std::size_t>(op)](dtype);
  if (loops.rows == nullptr) refuse_dtype(name_of(op), dtype);
  return loops;
}

}  // namespace ferrule::detail::cpu
