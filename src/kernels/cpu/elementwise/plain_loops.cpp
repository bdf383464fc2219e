// A loop for every op and dtype, in plain C++. A granule has a fixed size and its results go to a
// local array first, so the compiler vectorises what it can for the baseline processor.
#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/cpu/elementwise/loops.h"
#include "kernels/cpu/elementwise/scalar_ops.h"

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
  std::array<decltype(value_of(0)), granule> results;
  for (int lane = 0; lane < granule; ++lane) results[lane] = value_of(lane);
  std::memcpy(out + first * sizeof(results[0]), results.data(), sizeof(results));
}

template <MapOp op, typename T>
void map_loop(std::byte* out, const Source* sources, std::int64_t count) {
  constexpr int arity = row_of(op).arity;
  for (std::int64_t i = 0; i < count; i += granule) {
    const Granule<T> last(sources[arity - 1], i);
    if constexpr (arity == 1) {
      write_granule(out, i, [&](int lane) { return scalar::apply<op>(last[lane]); });
    } else if constexpr (arity == 2) {
      const Granule<T> first(sources[0], i);
      write_granule(out, i, [&](int lane) { return scalar::apply<op>(first[lane], last[lane]); });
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

template <MapOp op>
MapLoop map_loop_of(Dtype operand) {
  return visit_dtype(operand, []<typename T>(std::type_identity<T>) -> MapLoop {
    if constexpr (is_half_type<T> || !accepts(op, dtype_of<T>())) {
      return nullptr;
    } else {
      return &map_loop<op, decltype(shared_type<op, T>())>;
    }
  });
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

}  // namespace

MapLoop plain_map_loop(MapOp op, Dtype operand, Dtype result) {
  using enum MapOp;
  switch (op) {
    case Cast:
      return visit_dtype(
          operand, [&]<typename T>(std::type_identity<T>) { return cast_loop_from<T>(result); });
    case Abs: return map_loop_of<Abs>(operand);
    case Negative: return map_loop_of<Negative>(operand);
    case Sign: return map_loop_of<Sign>(operand);
    case Floor: return map_loop_of<Floor>(operand);
    case Ceil: return map_loop_of<Ceil>(operand);
    case Round: return map_loop_of<Round>(operand);
    case Sqrt: return map_loop_of<Sqrt>(operand);
    case Rsqrt: return map_loop_of<Rsqrt>(operand);
    case Exp: return map_loop_of<Exp>(operand);
    case Expm1: return map_loop_of<Expm1>(operand);
    case Log: return map_loop_of<Log>(operand);
    case Log1p: return map_loop_of<Log1p>(operand);
    case Sin: return map_loop_of<Sin>(operand);
    case Cos: return map_loop_of<Cos>(operand);
    case Tanh: return map_loop_of<Tanh>(operand);
    case Erf: return map_loop_of<Erf>(operand);
    case Log2: return map_loop_of<Log2>(operand);
    case Log10: return map_loop_of<Log10>(operand);
    case Tan: return map_loop_of<Tan>(operand);
    case Arcsin: return map_loop_of<Arcsin>(operand);
    case Arccos: return map_loop_of<Arccos>(operand);
    case Arctan: return map_loop_of<Arctan>(operand);
    case Sinh: return map_loop_of<Sinh>(operand);
    case Cosh: return map_loop_of<Cosh>(operand);
    case Arcsinh: return map_loop_of<Arcsinh>(operand);
    case Arccosh: return map_loop_of<Arccosh>(operand);
    case Arctanh: return map_loop_of<Arctanh>(operand);
    case Erfinv: return map_loop_of<Erfinv>(operand);
    case Sigmoid: return map_loop_of<Sigmoid>(operand);
    case BitwiseNot: return map_loop_of<BitwiseNot>(operand);
    case Imag: return map_loop_of<Imag>(operand);
    case Add: return map_loop_of<Add>(operand);
    case Subtract: return map_loop_of<Subtract>(operand);
    case Multiply: return map_loop_of<Multiply>(operand);
    case Divide: return map_loop_of<Divide>(operand);
    case FloorDivide: return map_loop_of<FloorDivide>(operand);
    case Remainder: return map_loop_of<Remainder>(operand);
    case Power: return map_loop_of<Power>(operand);
    case Arctan2: return map_loop_of<Arctan2>(operand);
    case Maximum: return map_loop_of<Maximum>(operand);
    case Minimum: return map_loop_of<Minimum>(operand);
    case Equal: return map_loop_of<Equal>(operand);
    case NotEqual: return map_loop_of<NotEqual>(operand);
    case Less: return map_loop_of<Less>(operand);
    case LessEqual: return map_loop_of<LessEqual>(operand);
    case BitwiseAnd: return map_loop_of<BitwiseAnd>(operand);
    case BitwiseOr: return map_loop_of<BitwiseOr>(operand);
    case BitwiseXor: return map_loop_of<BitwiseXor>(operand);
    case LeftShift: return map_loop_of<LeftShift>(operand);
    case RightShift: return map_loop_of<RightShift>(operand);
    case MakeComplex: return map_loop_of<MakeComplex>(operand);
    case RandomWord: return nullptr;  // Its one dtype has a vector loop.
    case Select: break;
  }
  return map_loop_of<Select>(operand);
}

ReduceLoop plain_reduce_loop(ReduceOp op, Dtype dtype) {
  switch (op) {
    case ReduceOp::Sum: return reduce_loop_of<ReduceOp::Sum>(dtype);
    case ReduceOp::Product: return reduce_loop_of<ReduceOp::Product>(dtype);
    case ReduceOp::Max: return reduce_loop_of<ReduceOp::Max>(dtype);
    case ReduceOp::Min: break;
  }
  return reduce_loop_of<ReduceOp::Min>(dtype);
}

}  // namespace ferrule::detail::cpu
