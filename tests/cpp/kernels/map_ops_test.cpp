// Every Map op, for every dtype that it accepts.
#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <cstring>
#include <limits>

#include "base/convert.h"
#include "kernels/harness.h"

namespace ferrule::detail::testing {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();
__extension__ using Whole = __int128;

Tensor run_op(MapOp op, Dtype result, std::vector<const Tensor*> operands) {
  ProgramBuilder builder;
  std::vector<int> args;
  args.reserve(operands.size());
  for (const Tensor* operand : operands) args.push_back(builder.load(operand->dtype));
  builder.store(builder.map(op, result, args));
  Tensor out(result, operands[0]->shape);
  operands.push_back(&out);
  run_program(builder.program, operands);
  return out;
}

Dtype result_of(const MapRow& row, Dtype operand) {
  return row.dtype_rule == DtypeRule::Compare ? Dtype::Bool : operand;
}

double floored_rest(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

double erfinv_by_bisection(double x) {
  const double size = std::abs(x);
  if (!(size < 1)) return size == 1 ? x * infinity : nan;
  double low = size / 2;
  double high = std::min(7 * size, 7.0);
  for (int step = 0; step < 60; ++step) {
    const double middle = (low + high) / 2;
    ((size < 0.5 ? std::erf(middle) < size : std::erfc(middle) > 1 - size) ? low : high) = middle;
  }
  return std::copysign(low, x);
}

double real_reference(MapOp op, double a, double b) {
  switch (op) {
    case MapOp::Abs: return std::abs(a);
    case MapOp::Negative: return -a;
    case MapOp::Sign: return a > 0 ? 1 : a < 0 ? -1 : a;
    case MapOp::Floor: return std::floor(a);
    case MapOp::Ceil: return std::ceil(a);
    case MapOp::Round: return std::rint(a);
    case MapOp::Sqrt: return std::sqrt(a);
    case MapOp::Rsqrt: return 1 / std::sqrt(a);
    case MapOp::Exp: return std::exp(a);
    case MapOp::Expm1: return std::expm1(a);
    case MapOp::Log: return std::log(a);
    case MapOp::Log1p: return std::log1p(a);
    case MapOp::Sin: return std::sin(a);
    case MapOp::Cos: return std::cos(a);
    case MapOp::Tanh: return std::tanh(a);
    case MapOp::Erf: return std::erf(a);
    case MapOp::Log2: return std::log2(a);
    case MapOp::Log10: return std::log10(a);
    case MapOp::Tan: return std::tan(a);
    case MapOp::Arcsin: return std::asin(a);
    case MapOp::Arccos: return std::acos(a);
    case MapOp::Arctan: return std::atan(a);
    case MapOp::Sinh: return std::sinh(a);
    case MapOp::Cosh: return std::cosh(a);
    case MapOp::Arcsinh: return std::asinh(a);
    case MapOp::Arccosh: return std::acosh(a);
    case MapOp::Arctanh: return std::atanh(a);
    case MapOp::Erfinv: return erfinv_by_bisection(a);
    case MapOp::Arctan2: return std::atan2(a, b);
    case MapOp::Sigmoid: return 1 / (1 + std::exp(-a));
    case MapOp::Add: return a + b;
    case MapOp::Subtract: return a - b;
    case MapOp::Multiply: return a * b;
    case MapOp::Divide: return a / b;
    case MapOp::FloorDivide:
      if (b == 0 || std::isnan(b)) return a / b;
      if (!std::isfinite(a)) return nan;
      return std::isinf(b) ? (a != 0 && (a < 0) != (b < 0) ? -1 : 0) : std::floor(a / b);
    case MapOp::Remainder: return floored_rest(a, b);
    case MapOp::Power: return std::pow(a, b);
    case MapOp::Maximum: return std::isnan(a) || std::isnan(b) ? nan : std::max(a, b);
    case MapOp::Minimum: return std::isnan(a) || std::isnan(b) ? nan : std::min(a, b);
    case MapOp::Equal: return a == b;
    case MapOp::NotEqual: return a != b;
    case MapOp::Less: return a < b;
    case MapOp::LessEqual: return a <= b;
    default: FAIL("no reference"); return 0;
  }
}

/// The error in units of the last place of `dtype`.
double ulps(double actual, double exact, Dtype dtype) {
  const double nearest = rounded(exact, dtype);
  if (actual == nearest || (std::isnan(actual) && std::isnan(exact))) return 0;
  if (!std::isfinite(actual) || !std::isfinite(nearest) || dtype == Dtype::Bool) return infinity;
  const int digits = dtype == Dtype::Float64   ? 52
                     : dtype == Dtype::Float32 ? 23
                     : dtype == Dtype::Float16 ? 10
                                               : 7;
  const int least = dtype == Dtype::Float64 ? -1022 : dtype == Dtype::Float16 ? -14 : -126;
  return std::abs(actual - exact) / std::ldexp(1.0, std::max(std::ilogb(exact), least) - digits);
}

/// Whether the device may take it for zero.
bool is_flushed(double value) {
  return on_metal() && value != 0 && std::abs(value) < std::numeric_limits<float>::min();
}

void check_real_op(MapOp op, const Tensor& a, const Tensor& b, double tolerance) {
  const MapRow& row = row_of(op);
  INFO(std::string(row.name), " of ", std::string(name_of(a.dtype)));
  const std::vector<double> left = a.values();
  const std::vector<double> right = b.values();
  std::vector<double> exact(left.size());
  for (std::size_t i = 0; i < exact.size(); ++i) exact[i] = real_reference(op, left[i], right[i]);
  const Dtype dtype = result_of(row, a.dtype);
  for_each_target([&] {
    const auto actual =
        run_op(op, dtype, row.arity == 1 ? std::vector{&a} : std::vector{&a, &b}).values();
    double worst = 0;
    std::size_t at = 0;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      if (is_flushed(left[i]) || is_flushed(right[i]) || is_flushed(exact[i])) continue;
      const double error = ulps(actual[i], exact[i], dtype);
      if (error > worst) worst = error, at = i;
    }
    INFO("at ", left[at], ", ", right[at], ": ", actual[at], " for ", exact[at]);
    CHECK(worst <= tolerance);
  });
}

/// Every pair of the values.
std::pair<Tensor, Tensor> pairs_of(Dtype dtype, const std::vector<double>& values) {
  const auto count = static_cast<std::int64_t>(values.size());
  const Tensor a(dtype, {count * count});
  const Tensor b(dtype, {count * count});
  for (std::int64_t i = 0; i < count * count; ++i) {
    a.set(i, values[i / count]);
    b.set(i, values[i % count]);
  }
  return {a, b};
}

TEST_CASE("float ops agree with double precision, at special values too") {
  const std::vector<double> values{0,   -0.0, 1,    -1,  2,        -2,        3,  -3,
                                   0.5, -0.5, 1.5,  2.5, -2.5,     0.25,      7,  -11,
                                   88,  100,  -100, 6e4, infinity, -infinity, nan};
  for (const Dtype dtype : {Dtype::Float16, Dtype::BFloat16, Dtype::Float32, Dtype::Float64}) {
    if (!is_tested(dtype)) continue;
    const auto operands = pairs_of(dtype, values);
    for (const MapRow& row : map_ops) {
      if (row.dtype_rule == DtypeRule::Special || !accepts(row.op, dtype)) continue;
      const bool inexact =
          row.op == MapOp::Power || (row.dtype_rule == DtypeRule::PromoteToFloat &&
                                     row.op != MapOp::Sqrt && row.op != MapOp::Divide);
      check_real_op(row.op, operands.first, operands.second,
                    !inexact         ? 0
                    : is_half(dtype) ? 0.51
                                     : 4);
    }
  }
}

TEST_CASE("float32 functions are within 4 ulp over the whole line") {
  constexpr std::int64_t count = 30001;
  Random random(1);
  const Tensor x(Dtype::Float32, {count});
  const Tensor y(Dtype::Float32, {count});
  const auto uniform = [&](double limit) {
    return limit * 0x1p-30 * random.between(-(1 << 30), 1 << 30);
  };
  for (std::int64_t i = 0; i < count; ++i) {
    const float any = std::bit_cast<float>(static_cast<std::uint32_t>(random.bits()));
    const double turn = static_cast<double>(random.between(-600000, 600000)) * std::acos(0.0);
    x.set(i, random.pick<double>({any, any, uniform(1.5), uniform(5), uniform(110), turn,
                                  1 + uniform(std::ldexp(1.0, -random.between(1, 24)))}));
    // Exponents for which the power is anywhere from subnormal to too large.
    const double exponent = uniform(110) / std::log(std::abs(x.get(i)));
    y.set(i, i % 2 == 0 ? exponent : std::round(exponent));
  }
  using enum MapOp;
  for (const MapOp op : {Rsqrt, Exp,     Expm1,   Log,     Log1p,  Sin,     Cos,    Tanh,
                         Erf,   Log2,    Log10,   Tan,     Arcsin, Arccos,  Arctan, Sinh,
                         Cosh,  Arcsinh, Arccosh, Arctanh, Erfinv, Sigmoid, Arctan2}) {
    check_real_op(op, x, y, 4);
  }
  check_real_op(Power, x, y, on_gpu() ? 4 : 0.51);
}

TEST_CASE("float32 functions keep the sign of zero") {
  const Tensor x(Dtype::Float32, {1});
  x.set(0, -0.0);
  using enum MapOp;
  for_each_target([&] {
    for (const MapOp op : {Sqrt, Expm1, Log1p, Sin, Tanh, Erf, Floor, Round, Tan, Arcsin, Arctan,
                           Sinh, Arcsinh, Arctanh, Erfinv}) {
      CHECK(std::signbit(run_op(op, Dtype::Float32, {&x}).get(0)));
    }
  });
}

Whole whole_at(const Tensor& tensor, std::int64_t index) {
  return visit_dtype(tensor.dtype, [&]<typename T>(std::type_identity<T>) -> Whole {
    if constexpr (std::is_integral_v<T>) return *reinterpret_cast<const T*>(tensor.address(index));
    return 0;
  });
}

Whole integer_power(Whole base, Whole exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 == 0 ? 1 : base) : 0;
  if (exponent == 0) return 1;
  const auto root = static_cast<std::uint64_t>(integer_power(base, exponent / 2));
  return root * root * (exponent % 2 == 0 ? 1 : static_cast<std::uint64_t>(base));
}

Whole integer_reference(MapOp op, Whole a, Whole b, int bits) {
  const bool shifts_out = b < 0 || b >= bits;
  const Whole rest = b == 0 ? 0 : (a % b + b) % b;
  switch (op) {
    case MapOp::Abs: return a < 0 ? -a : a;
    case MapOp::Negative: return -a;
    case MapOp::Sign: return (a > 0) - (a < 0);
    case MapOp::BitwiseNot: return bits == 1 ? 1 - a : ~a;
    case MapOp::Add: return bits == 1 ? a | b : a + b;
    case MapOp::Subtract: return bits == 1 ? a ^ b : a - b;
    case MapOp::Multiply: return static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b);
    case MapOp::FloorDivide: return b == 0 ? 0 : (a - rest) / b;
    case MapOp::Remainder: return rest;
    case MapOp::Power: return integer_power(a, b);
    case MapOp::Maximum: return a > b ? a : b;
    case MapOp::Minimum: return a < b ? a : b;
    case MapOp::Equal: return a == b;
    case MapOp::NotEqual: return a != b;
    case MapOp::Less: return a < b;
    case MapOp::LessEqual: return a <= b;
    case MapOp::BitwiseAnd: return a & b;
    case MapOp::BitwiseOr: return a | b;
    case MapOp::BitwiseXor: return a ^ b;
    case MapOp::LeftShift: return shifts_out ? 0 : a << b;
    case MapOp::RightShift: return shifts_out ? (a < 0 ? -1 : 0) : a >> b;
    default: FAIL("no reference"); return 0;
  }
}

TEST_CASE("integer and bool ops agree with 128-bit arithmetic") {
  // The infinities become each dtype's limits.
  const std::vector<double> values{0,  1,  -1, 2,  -2,  3,   7,        -7,       8,
                                   31, 32, 63, 64, 100, 4e9, infinity, -infinity};
  for (const DtypeRow& type : dtype_table) {
    if (is_inexact(type.dtype)) continue;
    const auto operands = pairs_of(type.dtype, values);
    const Tensor& a = operands.first;
    const Tensor& b = operands.second;
    const int bits = type.dtype == Dtype::Bool ? 1 : 8 * static_cast<int>(type.size_bytes);
    for (const MapRow& row : map_ops) {
      if (row.dtype_rule == DtypeRule::Special || !accepts(row.op, type.dtype)) continue;
      INFO(std::string(row.name), " of ", std::string(type.name));
      for_each_target([&] {
        const Tensor out = run_op(row.op, result_of(row, type.dtype),
                                  row.arity == 1 ? std::vector{&a} : std::vector{&a, &b});
        int wrong = 0;
        for (std::int64_t i = 0; i < a.shape[0]; ++i) {
          const Whole exact = integer_reference(row.op, whole_at(a, i), whole_at(b, i), bits);
          wrong += std::memcmp(out.address(i), &exact, size_of(out.dtype)) != 0 ? 1 : 0;
        }
        CHECK(wrong == 0);
      });
    }
  }
}

TEST_CASE("casts and selections agree with the scalar conversions") {
  std::vector<double> values{0,      -0.0,    1,       -1,       0.75,      -2.5,   127.5,
                             255,    256,     257,     259,      2049,      2051,   65519,
                             65520,  0x1p-24, 0x1p-25, 0x3p-25,  1e-40,     0x1p31, -3e9,
                             0x1p32, 1e19,    3.4e38,  infinity, -infinity, nan};
  std::erase_if(values, is_flushed);
  const auto count = static_cast<std::int64_t>(values.size());
  const Tensor condition(Dtype::Bool, {count});
  for (std::int64_t i = 0; i < count; ++i) condition.set(i, i % 3 == 0);
  for (const DtypeRow& from : dtype_table) {
    if (!is_tested(from.dtype)) continue;
    const Tensor x(from.dtype, {count});
    const Tensor reversed(from.dtype, {count});
    for (std::int64_t i = 0; i < count; ++i)
      x.set(i, values[i]), reversed.set(count - 1 - i, values[i]);
    for_each_target([&] {
      std::vector<double> expected = x.values();
      for (const DtypeRow& to : dtype_table) {
        if (!is_tested(to.dtype)) continue;
        INFO(std::string(from.name), " to ", std::string(to.name));
        for (std::int64_t i = 0; i < count; ++i) {
          expected[i] = visit_dtype(from.dtype, [&]<typename From>(std::type_identity<From>) {
            return visit_dtype(to.dtype, [&]<typename To>(std::type_identity<To>) {
              return convert<double>(convert<To>(*reinterpret_cast<const From*>(x.address(i))));
            });
          });
        }
        CHECK(worst_difference(run_op(MapOp::Cast, to.dtype, {&x}).values(), expected) == 0);
      }
      for (std::int64_t i = 0; i < count; ++i) expected[i] = (i % 3 == 0 ? x : reversed).get(i);
      const Tensor chosen = run_op(MapOp::Select, from.dtype, {&condition, &x, &reversed});
      CHECK(worst_difference(chosen.values(), expected) == 0);
    });
  }
}

TEST_CASE("complex ops") {
  using Complex = std::complex<float>;
  const auto of = [](Dtype dtype, auto value) {
    Tensor tensor(dtype, {1});
    std::memcpy(tensor.address(0), &value, sizeof(value));
    return tensor;
  };
  const Tensor a = of(Dtype::Complex64, Complex(11, 2));
  const Tensor b = of(Dtype::Complex64, Complex(1, 2));
  const Tensor three = of(Dtype::Float32, 3.0F);
  const Tensor four = of(Dtype::Float32, 4.0F);
  const auto complex_of = [](MapOp op, std::vector<const Tensor*> operands) {
    return *reinterpret_cast<const Complex*>(
        run_op(op, Dtype::Complex64, std::move(operands)).address(0));
  };
  CHECK(complex_of(MapOp::Add, {&a, &b}) == Complex(12, 4));
  CHECK(complex_of(MapOp::Subtract, {&a, &b}) == Complex(10, 0));
  CHECK(complex_of(MapOp::Multiply, {&a, &b}) == Complex(7, 24));
  CHECK(complex_of(MapOp::Divide, {&a, &b}) == Complex(3, -4));
  CHECK(complex_of(MapOp::Negative, {&a}) == Complex(-11, -2));
  CHECK(complex_of(MapOp::MakeComplex, {&three, &four}) == Complex(3, 4));
  CHECK(run_op(MapOp::Imag, Dtype::Float32, {&a}).get(0) == 2);
  CHECK(run_op(MapOp::Equal, Dtype::Bool, {&a, &a}).get(0) == 1);
  CHECK(run_op(MapOp::NotEqual, Dtype::Bool, {&a, &b}).get(0) == 1);
}

}  // namespace
}  // namespace ferrule::detail::testing
