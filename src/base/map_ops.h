// The table of element-wise ops, the reductions and the scans.
//
// The table drives type inference, exports and every back end. A new op does not compile until the
// back ends and the derivatives have it: see docs/extending.md.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "ferrule/dtype.h"

namespace ferrule::detail {

/// Each op rounds its result to its dtype; 16-bit floats compute in float32 first. Integers wrap.
enum class MapOp : std::uint8_t {
  /// To the result's dtype, which may be the same (a copy). Floats go to integers by truncation,
  /// saturating, with NaN as 0. Anything goes to bool as `!= 0`; complex to real by its real part.
  /// Everything goes to a 16-bit float by way of float32.
  Cast,
  Abs,  ///< Not for complex operands.
  Negative,
  Sign,  ///< NaN stays NaN.
  Floor,
  Ceil,
  Round,  ///< Ties to even.
  Sqrt,
  Rsqrt,
  Exp,
  Expm1,
  Log,
  Log1p,
  Sin,
  Cos,
  Tanh,
  Erf,
  Log2,
  Log10,
  Tan,
  Arcsin,
  Arccos,
  Arctan,
  Sinh,
  Cosh,
  Arcsinh,
  Arccosh,
  Arctanh,
  Erfinv,
  Sigmoid,
  BitwiseNot,  ///< Logical for bool.
  Imag,        ///< complex64 to float32.
  Add,         ///< `or` for bool.
  Subtract,    ///< `xor` for bool.
  Multiply,    ///< `and` for bool.
  Divide,
  FloorDivide,  ///< As NumPy's; an integer divided by 0 gives 0.
  Remainder,    ///< Has the divisor's sign, as NumPy's; an integer modulo 0 gives 0.
  Power,        ///< An integer to a negative power gives 0, but for bases 1 and -1.
  Arctan2,      ///< (y, x).
  Maximum,      ///< NaN wins.
  Minimum,
  Equal,
  NotEqual,
  Less,
  LessEqual,
  BitwiseAnd,
  BitwiseOr,
  BitwiseXor,
  LeftShift,  ///< A count that is negative or not below the width shifts every bit out.
  RightShift,
  MakeComplex,  ///< Two float32 to complex64.
  /// (uint64 key, uint32 index, uint32 count) to word `index` of the `count` that the key gives.
  /// With h = ceil(count / 2), Threefry's counter (i, i + h) gives words i and i + h, and an odd
  /// count ends with the counter (h - 1, 0). The key's high half is its first word.
  RandomWord,
  Select,  ///< (bool, if true, if false).
};

/// A set of DtypeKind.
using KindSet = std::uint8_t;
constexpr KindSet kind_bit(DtypeKind kind) {
  return static_cast<KindSet>(1U << static_cast<unsigned>(kind));
}
inline constexpr KindSet bools = kind_bit(DtypeKind::Bool);
inline constexpr KindSet integers = kind_bit(DtypeKind::Unsigned) | kind_bit(DtypeKind::Signed);
inline constexpr KindSet floats = kind_bit(DtypeKind::Float);
inline constexpr KindSet complexes = kind_bit(DtypeKind::Complex);
inline constexpr KindSet any_kind = bools | integers | floats | complexes;

enum class DtypeRule : std::uint8_t {
  Promote,         ///< Operands and result have the promoted dtype.
  PromoteToFloat,  ///< The same, but bool and integers become float32.
  Compare,         ///< Operands have the promoted dtype; the result is bool.
  Special,         ///< See the op.
};

struct MapRow {
  MapOp op;
  std::string_view name;
  int arity;
  DtypeRule dtype_rule;
  KindSet kinds;  ///< The operand dtypes, after promotion, that every back end implements.
};

inline constexpr std::array map_ops{
    MapRow{MapOp::Cast, "astype", 1, DtypeRule::Special, any_kind},
    MapRow{MapOp::Abs, "abs", 1, DtypeRule::Promote, integers | floats},
    MapRow{MapOp::Negative, "negative", 1, DtypeRule::Promote, integers | floats | complexes},
    MapRow{MapOp::Sign, "sign", 1, DtypeRule::Promote, integers | floats},
    MapRow{MapOp::Floor, "floor", 1, DtypeRule::Promote, floats},
    MapRow{MapOp::Ceil, "ceil", 1, DtypeRule::Promote, floats},
    MapRow{MapOp::Round, "round", 1, DtypeRule::Promote, floats},
    MapRow{MapOp::Sqrt, "sqrt", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Rsqrt, "rsqrt", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Exp, "exp", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Expm1, "expm1", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Log, "log", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Log1p, "log1p", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Sin, "sin", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Cos, "cos", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Tanh, "tanh", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Erf, "erf", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Log2, "log2", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Log10, "log10", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Tan, "tan", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Arcsin, "arcsin", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Arccos, "arccos", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Arctan, "arctan", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Sinh, "sinh", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Cosh, "cosh", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Arcsinh, "arcsinh", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Arccosh, "arccosh", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Arctanh, "arctanh", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Erfinv, "erfinv", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Sigmoid, "sigmoid", 1, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::BitwiseNot, "bitwise_invert", 1, DtypeRule::Promote, bools | integers},
    MapRow{MapOp::Imag, "imag", 1, DtypeRule::Special, complexes},
    MapRow{MapOp::Add, "add", 2, DtypeRule::Promote, any_kind},
    MapRow{MapOp::Subtract, "subtract", 2, DtypeRule::Promote, any_kind},
    MapRow{MapOp::Multiply, "multiply", 2, DtypeRule::Promote, any_kind},
    MapRow{MapOp::Divide, "divide", 2, DtypeRule::PromoteToFloat, floats | complexes},
    MapRow{MapOp::FloorDivide, "floor_divide", 2, DtypeRule::Promote, integers | floats},
    MapRow{MapOp::Remainder, "remainder", 2, DtypeRule::Promote, integers | floats},
    MapRow{MapOp::Power, "power", 2, DtypeRule::Promote, integers | floats},
    MapRow{MapOp::Arctan2, "arctan2", 2, DtypeRule::PromoteToFloat, floats},
    MapRow{MapOp::Maximum, "maximum", 2, DtypeRule::Promote, bools | integers | floats},
    MapRow{MapOp::Minimum, "minimum", 2, DtypeRule::Promote, bools | integers | floats},
    MapRow{MapOp::Equal, "equal", 2, DtypeRule::Compare, any_kind},
    MapRow{MapOp::NotEqual, "not_equal", 2, DtypeRule::Compare, any_kind},
    MapRow{MapOp::Less, "less", 2, DtypeRule::Compare, bools | integers | floats},
    MapRow{MapOp::LessEqual, "less_equal", 2, DtypeRule::Compare, bools | integers | floats},
    MapRow{MapOp::BitwiseAnd, "bitwise_and", 2, DtypeRule::Promote, bools | integers},
    MapRow{MapOp::BitwiseOr, "bitwise_or", 2, DtypeRule::Promote, bools | integers},
    MapRow{MapOp::BitwiseXor, "bitwise_xor", 2, DtypeRule::Promote, bools | integers},
    MapRow{MapOp::LeftShift, "left_shift", 2, DtypeRule::Promote, integers},
    MapRow{MapOp::RightShift, "right_shift", 2, DtypeRule::Promote, integers},
    MapRow{MapOp::MakeComplex, "complex", 2, DtypeRule::Special, floats},
    MapRow{MapOp::RandomWord, "random", 3, DtypeRule::Special, integers},
    MapRow{MapOp::Select, "where", 3, DtypeRule::Special, any_kind},
};

constexpr bool map_ops_cover_the_enum_in_order() {
  for (std::size_t i = 0; i < map_ops.size(); ++i) {
    if (static_cast<std::size_t>(map_ops[i].op) != i) return false;
  }
  return map_ops.back().op == MapOp::Select;
}
static_assert(map_ops_cover_the_enum_in_order(), "every MapOp needs a row, and Select comes last");

constexpr const MapRow& row_of(MapOp op) { return map_ops[static_cast<std::size_t>(op)]; }
constexpr bool accepts(MapOp op, Dtype operand) {
  return (row_of(op).kinds & kind_bit(kind_of(operand))) != 0;
}

/// Whether it takes longer than reading its result from memory, and so is never done twice.
constexpr bool is_costly(MapOp op) { return op == MapOp::RandomWord; }

/// The result has the operand's dtype; 16-bit floats accumulate in float32 and round once. Sum and
/// Product take 32- and 64-bit integers, floats and complex64; Max and Min take all but complex64,
/// and NaN wins.
enum class ReduceOp : std::uint8_t { Sum, Product, Max, Min };

constexpr std::string_view name_of(ReduceOp op) {
  constexpr std::array<std::string_view, 4> names{"sum", "prod", "max", "min"};
  return names[static_cast<std::size_t>(op)];
}

/// The first index of the extreme value, or of the first NaN. For all dtypes but complex64.
enum class ArgReduceOp : std::uint8_t { ArgMax, ArgMin };

/// The result has the operand's dtype. Floats accumulate in float32 or wider, and NaN wins.
enum class ScanOp : std::uint8_t { Sum, Product, Max, Min, LogSumExp };

constexpr std::string_view name_of(ScanOp op) {
  constexpr std::array<std::string_view, 5> names{"cumsum", "cumprod", "cummax", "cummin",
                                                  "logcumsumexp"};
  return names[static_cast<std::size_t>(op)];
}

constexpr bool accepts(ScanOp op, Dtype dtype) {
  if (dtype == Dtype::Complex64) return op == ScanOp::Sum || op == ScanOp::Product;
  return is_floating(dtype) || (size_of(dtype) >= 4 && op != ScanOp::LogSumExp);
}

}  // namespace ferrule::detail
