// The element-wise functions. One with a usual signature is a row of a table.
#include "ferrule/ops/elementwise.h"

#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace ferrule::python {
namespace {

enum class Also : std::uint8_t { Nothing, Method, Property };

struct UnaryRow {
  const char* name;
  Array (*op)(const Array&, StreamOrDevice);
  const char* doc;
  Also also = Also::Nothing;
};

struct BinaryRow {
  const char* name;
  Array (*op)(ArrayOrScalar, ArrayOrScalar, StreamOrDevice);
  const char* doc;
};

constexpr UnaryRow unary_rows[] = {
    {"abs", abs, "The absolute value; float32 for complex numbers.", Also::Method},
    {"negative", negative, "-a."},
    {"positive", positive, "+a, which is `a`."},
    {"sign", sign, "-1, 0 or 1; for complex numbers, a / |a|."},
    {"square", square, "a * a.", Also::Method},
    {"reciprocal", reciprocal, "1 / a.", Also::Method},
    {"floor", floor, "Rounds down to a whole number."},
    {"ceil", ceil, "Rounds up to a whole number."},
    {"trunc", trunc, "Rounds toward zero to a whole number."},
    {"sqrt", sqrt, "The square root.", Also::Method},
    {"rsqrt", rsqrt, "1 / sqrt(a).", Also::Method},
    {"exp", exp, "e to the power a.", Also::Method},
    {"expm1", expm1, "exp(a) - 1, accurate near 0."},
    {"log", log, "The natural logarithm.", Also::Method},
    {"log1p", log1p, "log(1 + a), accurate near 0.", Also::Method},
    {"sin", sin, "The sine of an angle in radians.", Also::Method},
    {"cos", cos, "The cosine of an angle in radians.", Also::Method},
    {"tanh", tanh, "The hyperbolic tangent."},
    {"erf", erf, "The error function."},
    {"log2", log2, "The logarithm to base 2.", Also::Method},
    {"log10", log10, "The logarithm to base 10.", Also::Method},
    {"tan", tan, "The tangent of an angle in radians."},
    {"arcsin", arcsin, "The inverse of `sin`, from -pi / 2 to pi / 2."},
    {"arccos", arccos, "The inverse of `cos`, from 0 to pi."},
    {"arctan", arctan, "The inverse of `tan`, from -pi / 2 to pi / 2."},
    {"sinh", sinh, "The hyperbolic sine."},
    {"cosh", cosh, "The hyperbolic cosine."},
    {"arcsinh", arcsinh, "The inverse of `sinh`."},
    {"arccosh", arccosh, "The inverse of `cosh`; NaN below 1."},
    {"arctanh", arctanh, "The inverse of `tanh`."},
    {"erfinv", erfinv, "The inverse of `erf`."},
    {"sigmoid", sigmoid, "1 / (1 + exp(-a))."},
    {"lgamma", lgamma, "The logarithm of the gamma function's magnitude."},
    {"digamma", digamma, "The derivative of `lgamma`."},
    {"degrees", degrees, "Radians to degrees."},
    {"radians", radians, "Degrees to radians."},
    {"real", real, "The real part.", Also::Property},
    {"imag", imag, "The imaginary part; zeros for a real array.", Also::Property},
    {"conj", conjugate, "The complex conjugate.", Also::Method},
    {"conjugate", conjugate, "The complex conjugate."},
    {"isnan", isnan, "Which elements are NaN."},
    {"isinf", isinf, "Which elements are infinite."},
    {"isposinf", isposinf, "Which elements are positive infinity."},
    {"isneginf", isneginf, "Which elements are negative infinity."},
    {"isfinite", isfinite, "Which elements are neither infinite nor NaN."},
    {"logical_not", logical_not, "Which elements are zero."},
    {"bitwise_invert", bitwise_invert, "Flips every bit; for bool, negates."},
    {"stop_gradient", stop_gradient, "The value of `a`, as a constant for differentiation."},
};

constexpr BinaryRow binary_rows[] = {
    {"add", add, "a + b."},
    {"subtract", subtract, "a - b."},
    {"multiply", multiply, "a * b."},
    {"divide", divide, "a / b; float32 for integers."},
    {"floor_divide", floor_divide, "a / b, rounded down. An integer divided by 0 gives 0."},
    {"remainder", remainder, "What `floor_divide` leaves, with the sign of b."},
    {"power", power, "a to the power b."},
    {"pow", power, "a to the power b."},
    {"arctan2", arctan2, "The angle of the point (b, a), from -pi to pi."},
    {"logaddexp", logaddexp, "log(exp(a) + exp(b)), without overflow."},
    {"maximum", maximum, "The larger of each pair. NaN wins."},
    {"minimum", minimum, "The smaller of each pair. NaN wins."},
    {"equal", equal, "a == b."},
    {"not_equal", not_equal, "a != b."},
    {"less", less, "a < b."},
    {"less_equal", less_equal, "a <= b."},
    {"greater", greater, "a > b."},
    {"greater_equal", greater_equal, "a >= b."},
    {"logical_and", logical_and, "Where both are not zero."},
    {"logical_or", logical_or, "Where either is not zero."},
    {"logical_xor", logical_xor, "Where exactly one is not zero."},
    {"bitwise_and", bitwise_and, "a & b."},
    {"bitwise_or", bitwise_or, "a | b."},
    {"bitwise_xor", bitwise_xor, "a ^ b."},
    {"left_shift", left_shift, "a << b."},
    {"bitwise_left_shift", left_shift, "a << b."},
    {"right_shift", right_shift, "a >> b, which keeps the sign."},
    {"bitwise_right_shift", right_shift, "a >> b, which keeps the sign."},
};

void bind_tables(nb::module_& m) {
  for (const UnaryRow& row : unary_rows) {
    const auto op = row.op;
    m.def(
        row.name,
        [op](OperandArgument a, StreamArgument s) {
          const Array* array = as_array(a.object);
          return array != nullptr ? op(*array, s) : op(a.array(), s);
        },
        "a"_a, nb::kw_only(), stream_keyword(), row.doc);
    if (row.also == Also::Method) {
      def_method(
          row.name, [op](const Array& a, StreamArgument s) { return op(a, s); }, nb::kw_only(),
          stream_keyword(), row.doc);
    } else if (row.also == Also::Property) {
      def_property(
          row.name, [op](const Array& a) { return op(a, {}); }, row.doc);
    }
  }
  for (const BinaryRow& row : binary_rows) {
    m.def(
        row.name,
        [op = row.op](OperandArgument a, OperandArgument b, StreamArgument s) {
          return op(Operand(a.object, b.object), Operand(b.object, a.object), s);
        },
        "a"_a, "b"_a, nb::kw_only(), stream_keyword(), row.doc);
  }
}

Array clipped(OperandArgument a, OperandArgument low, OperandArgument high, StreamArgument s) {
  std::optional<Operand> lower;
  std::optional<Operand> upper;
  if (!low.object.is_none()) lower.emplace(low.object, a.object);
  if (!high.object.is_none()) upper.emplace(high.object, a.object);
  return clip(a.array(), lower, upper, s);
}

void def_closeness(nb::module_& m, const char* name, decltype(&isclose) op, const char* doc) {
  m.def(
      name,
      [op](OperandArgument a, OperandArgument b, double rtol, double atol, bool equal_nan,
           StreamArgument s) {
        return op(Operand(a.object), Operand(b.object), rtol, atol, equal_nan, s);
      },
      "a"_a, "b"_a, "rtol"_a = 1e-5, "atol"_a = 1e-8, nb::kw_only(), "equal_nan"_a = false,
      stream_keyword(), doc);
}

}  // namespace

void bind_elementwise(nb::module_& m) {
  bind_tables(m);
  for (const std::string name : {"sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2"})
    def_alias(m, ("a" + name).c_str(), ("arc" + name).c_str());
  def_with_method(
      m, "astype",
      [](const Array& a, Dtype dtype, StreamArgument s) { return astype(a, dtype, s); }, "dtype"_a,
      stream_keyword(),
      "Converts the elements. Floats go to integers by truncation, saturating, with NaN as 0.");
  def_with_method(
      m, "round",
      [](OperandArgument a, int decimals, StreamArgument s) {
        return round(a.array(), decimals, s);
      },
      "decimals"_a = 0, nb::kw_only(), stream_keyword(),
      "Rounds to a number of decimals, ties to even.");
  m.def(
      "divmod",
      [](OperandArgument a, OperandArgument b, StreamArgument s) {
        const auto results = divmod(Operand(a.object, b.object), Operand(b.object, a.object), s);
        return std::vector{results.first, results.second};
      },
      "a"_a, "b"_a, nb::kw_only(), stream_keyword(),
      "The results of `floor_divide` and `remainder`.");
  m.def(
      "where",
      [](OperandArgument condition, OperandArgument x, OperandArgument y, StreamArgument s) {
        return where(Operand(condition.object), Operand(x.object, y.object),
                     Operand(y.object, x.object), s);
      },
      "condition"_a, "x"_a, "y"_a, nb::kw_only(), stream_keyword(),
      "`x` where the condition is not zero, and `y` elsewhere.");
  m.def("clip", &clipped, "a"_a, "a_min"_a.none(), "a_max"_a.none(), nb::kw_only(),
        stream_keyword(), "Limits the elements to a range. One of the bounds may be None.");
  m.def(
      "nan_to_num",
      [](OperandArgument a, double nan, std::optional<double> positive,
         std::optional<double> negative,
         StreamArgument s) { return nan_to_num(a.array(), nan, positive, negative, s); },
      "a"_a, "nan"_a = 0.0, "posinf"_a = nb::none(), "neginf"_a = nb::none(), nb::kw_only(),
      stream_keyword(),
      "Replaces NaN and infinities; those by default with the dtype's largest and lowest values.");
  def_closeness(m, "isclose", isclose,
                "Where |a - b| <= atol + rtol * |b|. An infinity is close only to itself.");
  def_closeness(m, "allclose", allclose, "Whether `isclose` holds everywhere.");
  m.def(
      "array_equal",
      [](OperandArgument a, OperandArgument b, bool equal_nan, StreamArgument s) {
        return array_equal(Operand(a.object, b.object), Operand(b.object, a.object), equal_nan, s);
      },
      "a"_a, "b"_a, nb::kw_only(), "equal_nan"_a = false, stream_keyword(),
      "Whether the shapes and all elements are equal. The dtypes may differ.");
}

}  // namespace ferrule::python
