#include "kernels/cpu/elementwise/assembly/formula.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numbers>
#include <set>

#include "kernels/cpu/simd/coefficients.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::uint32_t sign_bit = 0x80000000U;

/// Each function appends terms, and gives the index of the result. The functions of analysis are
/// the twins of those in math-inl.h, and a bool is a mask.
class Writer {
 public:
  using enum Operation;

  explicit Writer(bool can_scale) : can_scale_(can_scale) {}

  std::vector<Term> terms() && { return std::move(terms_); }

  int load(int port, Dtype dtype) {
    const int lanes = add({Load, {-1, -1, -1}, static_cast<std::uint32_t>(port)});
    if (dtype == Dtype::BFloat16) return shift(ShiftLeft, lanes, 16);
    if (dtype != Dtype::Bool) return lanes;
    return shift(ShiftRightSigned, op(SubtractWords, word(0), lanes), 31);
  }

  void store(int port, Dtype dtype, int x) {
    if (dtype == Dtype::BFloat16) x = shift(ShiftRight, x, 16);
    if (dtype == Dtype::Bool) x = shift(ShiftRight, x, 31);
    add({Store, {x, -1, -1}, static_cast<std::uint32_t>(port)});
  }

  int apply(const Meaning& meaning, int a, int b, int c) {
    if (meaning.op == MapOp::Cast) return cast(meaning, a);
    if (meaning.op == MapOp::Select) return op(Choose, a, b, c);
    if (meaning.operand == Dtype::Bool) return logic(meaning.op, a, b);
    if (meaning.operand == Dtype::Int32) return on_integers(meaning.op, a, b);
    return b < 0 ? unary(meaning.op, a) : binary(meaning.op, a, b);
  }

 private:
  struct Exponential {
    int exponent;
    int exponent_bits;
    int r;
    int tail;
  };

  int add(const Term& term) {
    terms_.push_back(term);
    return static_cast<int>(terms_.size()) - 1;
  }
  int op(Operation operation, int a, int b = -1, int c = -1) { return add({operation, {a, b, c}}); }
  int word(std::uint32_t bits) { return add({Constant, {-1, -1, -1}, bits}); }
  int number(double value) { return word(std::bit_cast<std::uint32_t>(static_cast<float>(value))); }
  int shift(Operation operation, int x, std::uint32_t bits) {
    return add({operation, {x, -1, -1}, bits});
  }
  int compare(Relation relation, int a, int b) {
    return add({Compare, {a, b, -1}, static_cast<std::uint32_t>(relation)});
  }
  int is_nan(int x) { return compare(Relation::Unordered, x, x); }
  int flip(int x) { return op(Xor, x, word(~0U)); }
  int abs(int x) { return op(AndNot, word(sign_bit), x); }
  int with_sign_of(int x, int magnitude) { return op(Or, magnitude, op(And, x, word(sign_bit))); }
  int at_most(int x, double limit) { return op(Min, number(limit), x); }

  int cast(const Meaning& meaning, int x) {
    if (meaning.operand == Dtype::Int32)
      return meaning.result == Dtype::Bool ? flip(op(EqualWords, x, word(0)))
                                           : op(WordsToFloats, x);
    if (meaning.result == Dtype::Bool) return compare(Relation::NotEqual, x, word(0));
    if (meaning.operand == Dtype::Bool)
      return op(And, x, meaning.result == Dtype::Int32 ? word(1) : number(1));
    if (meaning.precision == Dtype::Float16) return op(RoundToFloat16, x);
    if (meaning.precision != Dtype::BFloat16) return x;
    const int odd = shift(ShiftRight, shift(ShiftLeft, x, 15), 31);
    int rounded = op(AddWords, op(AddWords, x, word(0x7fffU)), odd);
    if (!meaning.has_short_nans) {
      const int quiet = op(Or, x, word(0x400000U));
      rounded = op(Choose, is_nan(x), quiet, rounded);
    }
    return op(And, rounded, word(0xffff0000U));
  }

  int logic(MapOp map_op, int a, int b) {
    if (map_op == MapOp::BitwiseNot) return flip(a);
    return op(map_op == MapOp::BitwiseAnd ? And : Or, a, b);
  }

  int on_integers(MapOp map_op, int a, int b) {
    switch (map_op) {
      case MapOp::Add: return op(AddWords, a, b);
      case MapOp::Subtract: return op(SubtractWords, a, b);
      case MapOp::Multiply: return op(MultiplyWords, a, b);
      case MapOp::Maximum: return op(MaxWords, a, b);
      case MapOp::Minimum: return op(MinWords, a, b);
      case MapOp::Equal: return op(EqualWords, a, b);
      case MapOp::NotEqual: return flip(op(EqualWords, a, b));
      case MapOp::Less: return op(GreaterWords, b, a);
      default: return flip(op(GreaterWords, a, b));
    }
  }

  int unary(MapOp map_op, int x) {
    switch (map_op) {
      case MapOp::Abs: return abs(x);
      case MapOp::Negative: return op(Xor, x, word(sign_bit));
      case MapOp::Sqrt: return op(Sqrt, x);
      case MapOp::Rsqrt: {
        const int root = op(Sqrt, x);
        return op(Divide, number(1), root);
      }
      case MapOp::Exp: return exp(x);
      case MapOp::Tanh: return tanh(x);
      case MapOp::Erf: return erf(x);
      default: return sigmoid(x);
    }
  }

  int binary(MapOp map_op, int a, int b) {
    switch (map_op) {
      case MapOp::Add: return op(Add, a, b);
      case MapOp::Subtract: return op(Subtract, a, b);
      case MapOp::Multiply: return op(Multiply, a, b);
      case MapOp::Divide: return op(Divide, a, b);
      case MapOp::Equal: return compare(Relation::Equal, a, b);
      case MapOp::NotEqual: return compare(Relation::NotEqual, a, b);
      case MapOp::Less: return compare(Relation::Less, a, b);
      case MapOp::LessEqual: return compare(Relation::LessEqual, a, b);
      default: {
        const int extreme = op(map_op == MapOp::Maximum ? Max : Min, a, b);
        return op(Choose, is_nan(a), a, extreme);
      }
    }
  }

  int polynomial(int x, std::span<const double> coefficients) {
    int sum = number(coefficients.back());
    for (std::size_t i = coefficients.size() - 1; i-- > 0;)
      sum = op(MulAdd, sum, x, number(coefficients[i]));
    return sum;
  }

  Exponential split_exponential(int x) {
    const int rounder = number(float_rounder);
    const int rounded = op(MulAdd, x, number(std::numbers::log2e_v<float>), rounder);
    const int n = op(Subtract, rounded, rounder);
    const int coarse = op(NegMulAdd, n, number(ln2_high), x);
    const int r = op(NegMulAdd, n, number(ln2_low), coarse);
    return {n, rounded, r, polynomial(r, exp_tail)};
  }

  int power_of_two(int exponent) {
    const int shifted = shift(ShiftLeft, exponent, 23);
    return op(AddWords, shifted, number(1));
  }

  int exp(int x) {
    const int vanishes = compare(Relation::Less, x, number(exp_vanishes_below));
    const Exponential e = split_exponential(op(AndNot, vanishes, at_most(x, exp_overflows_at)));
    const int one = number(1);
    const int mantissa = op(MulAdd, op(MulAdd, e.tail, e.r, one), e.r, one);
    if (can_scale_) return op(AndNot, vanishes, op(Scale, mantissa, e.exponent));
    const int half = shift(ShiftRight, e.exponent_bits, 1);
    const int scaled = op(Multiply, mantissa, power_of_two(half));
    const int rest = power_of_two(op(SubtractWords, e.exponent_bits, half));
    return op(AndNot, vanishes, op(Multiply, scaled, rest));
  }

  int tanh(int x) {
    const int magnitude = at_most(abs(x), tanh_is_one_at);
    const Exponential e = split_exponential(op(Add, magnitude, magnitude));
    const int excess = op(MulAdd, op(Multiply, e.r, e.r), e.tail, e.r);
    const int scale = power_of_two(e.exponent_bits);
    const int grown = op(MulAdd, scale, excess, op(Subtract, scale, number(1)));
    return with_sign_of(x, op(Divide, grown, op(Add, grown, number(2))));
  }

  int sigmoid(int x) {
    const int small = exp(op(Or, x, word(sign_bit)));
    const int one = number(1);
    const int numerator = op(Choose, compare(Relation::Less, x, word(0)), small, one);
    return op(Divide, numerator, op(Add, one, small));
  }

  int erf(int x) {
    const int a = at_most(abs(x), erf_is_one_at);
    const int rest = exp(polynomial(op(Subtract, a, number(1)), erf_log_rest));
    const int far = op(Subtract, number(1), rest);
    const int near = op(MulAdd, a, polynomial(op(Multiply, a, a), erf_ratio), a);
    return with_sign_of(x, op(Choose, compare(Relation::Less, a, number(1)), near, far));
  }

  bool can_scale_;
  std::vector<Term> terms_;
};

Dtype dtype_of_argument(const Meaning& meaning, int position) {
  return meaning.op == MapOp::Select && position == 0 ? Dtype::Bool : meaning.operand;
}

}  // namespace

bool has_formula(const Step& step) {
  using enum MapOp;
  const auto is_among = [&](std::initializer_list<MapOp> ops) {
    return std::find(ops.begin(), ops.end(), step.meaning.op) != ops.end();
  };
  const auto fits_lane = [](Dtype dtype) {
    return dtype == Dtype::Float32 || dtype == Dtype::Bool || is_half(dtype);
  };
  const Dtype operand = step.meaning.operand;
  const Dtype result = step.meaning.result;
  if (step.meaning.op == Cast) {
    return result == Dtype::Int32
               ? operand == Dtype::Bool
               : fits_lane(result) && (fits_lane(operand) || operand == Dtype::Int32);
  }
  if (operand == Dtype::Bool) return is_among({BitwiseNot, BitwiseAnd, BitwiseOr});
  if (is_among(
          {Add, Subtract, Multiply, Maximum, Minimum, Equal, NotEqual, Less, LessEqual, Select}))
    return operand == Dtype::Float32 || operand == Dtype::Int32;
  return operand == Dtype::Float32 &&
         is_among({Abs, Negative, Sqrt, Rsqrt, Exp, Tanh, Erf, Sigmoid, Divide});
}

Ports ports_of(std::span<const Step> strip) {
  Ports ports;
  std::set<std::int16_t> known;
  for (const Step& step : strip) {
    for (int i = 0; i < step.arity; ++i) {
      if (known.insert(step.args[i]).second)
        ports.all.push_back({step.args[i], dtype_of_argument(step.meaning, i)});
    }
    known.insert(step.result);
  }
  ports.input_count = static_cast<int>(ports.all.size());
  for (std::size_t i = 0; i < strip.size(); ++i) {
    if (!strip[i].is_local())
      ports.all.push_back({static_cast<std::int16_t>(i), strip[i].meaning.result});
  }
  return ports;
}

std::vector<Term> formula_of(std::span<const Step> strip, const Ports& ports, std::uint64_t uniform,
                             bool can_scale) {
  Writer writer(can_scale);
  std::map<std::int16_t, int> term_in;
  const auto read = [&](std::int16_t held) {
    if (const auto found = term_in.find(held); found != term_in.end()) return found->second;
    int port = 0;
    while (ports.all[port].index != held) ++port;
    const int term = writer.load(port, ports.all[port].dtype);
    // One load of a uniform value serves all the vectors, which is cheaper than a register for it.
    if ((uniform >> port & 1) == 0) term_in[held] = term;
    return term;
  };
  for (const Step& step : strip) {
    std::array<int, 3> args{-1, -1, -1};
    for (int i = 0; i < step.arity; ++i) args[i] = read(step.args[i]);
    term_in[step.result] = writer.apply(step.meaning, args[0], args[1], args[2]);
  }
  // Last, as an output may take the place of an input.
  for (int port = ports.input_count; port < std::ssize(ports.all); ++port) {
    const Step& step = strip[ports.all[port].index];
    writer.store(port, step.meaning.result, term_in[step.result]);
  }
  return std::move(writer).terms();
}

}  // namespace ferrule::detail::cpu
