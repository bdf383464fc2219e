// A loop for every op and dtype, in plain C++. A granule has a fixed size and its results go to a
// local array first, so the compiler vectorises what it can for the baseline processor.
#include <algorithm>
#include <array>
#include <cstring>

#include "ferrule/error.h"
#include "kernels/cpu/elementwise/loops.h"
#include "kernels/cpu/elementwise/ops-inl.h"

namespace ferrule::detail::cpu {
namespace {

/// A bool is read as a byte: lanes past the end of a block, and files, may hold any value.
template <typename T>
T element(const std::byte* data, std::int64_t index) {
  if constexpr (std::is_same_v<T, bool>) {
    return data[index] != std::byte{0};
  } else {
    T value;
    std::memcpy(static_cast<void*>(&value), data + index * sizeof(T), sizeof(T));
    return value;
  }
}

template <typename T>
struct Granule {
  const std::byte* data;

  Granule(const Source& source, std::int64_t first)
      : data(source.data + first * source.stride * sizeof(T)) {}
  T operator[](int lane) const { return element<T>(data, lane); }
};

template <typename Function>
void write_granule(std::byte* out, std::int64_t first, const Function& value_of) {
  static_assert(!std::is_void_v<decltype(value_of(0))>, "each op needs a line in `on_elements`");
  std::array<decltype(value_of(0)), granule> results;
  for (int lane = 0; lane < granule; ++lane) results[lane] = value_of(lane);
  std::memcpy(out + first * sizeof(results[0]), results.data(), sizeof(results));
}

template <MapOp op, typename T>
void plain_loop(std::byte* out, const Source* sources, std::int64_t count) {
  constexpr int arity = row_of(op).arity;
  for (std::int64_t i = 0; i < count; i += granule) {
    const Granule<T> last(sources[arity - 1], i);
    if constexpr (arity == 1) {
      write_granule(out, i, [&](int lane) { return scalar::on_elements<op>(last[lane]); });
    } else if constexpr (arity == 2) {
      const Granule<T> first(sources[0], i);
      write_granule(out, i,
                    [&](int lane) { return scalar::on_elements<op>(first[lane], last[lane]); });
    } else {
      const Granule<bool> condition(sources[0], i);
      const Granule<T> chosen(sources[1], i);
      write_granule(out, i, [&](int lane) {
        const T if_true = chosen[lane];
        const T if_false = last[lane];
        return condition[lane] ? if_true : if_false;
      });
    }
  }
}

template <typename To, typename From>
void cast_loop(std::byte* out, const Source* sources, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += granule) {
    const Granule<From> from(sources[0], i);
    write_granule(out, i, [&](int lane) { return convert<To>(from[lane]); });
  }
}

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

/// Signed integers share the loops of unsigned ones where the bits come out the same.
template <MapOp op, typename T>
constexpr auto shared_type() {
  using enum MapOp;
  constexpr std::array ops{Negative, BitwiseNot, Add,       Subtract,   Multiply,  Equal,
                           NotEqual, BitwiseAnd, BitwiseOr, BitwiseXor, LeftShift, Select};
  if constexpr (std::is_integral_v<T> && std::is_signed_v<T> &&
                std::find(ops.begin(), ops.end(), op) != ops.end()) {
    return std::make_unsigned_t<T>{};
  } else {
    return T{};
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
  if (const MapLoop loop = vector_map_loop(op, operand, result)) return loop;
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
