#include "kernels/cpu/elementwise/assembly/formula.h"

#include <algorithm>
#include <map>
#include <set>

#include "kernels/cpu/elementwise/assembly/tracer.h"
#include "kernels/cpu/elementwise/ops-inl.h"

// The formulas are traced in the baseline target's namespace, whichever target they will run in.
HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::tracing {

namespace simd = HWY_NAMESPACE;

// NOLINTNEXTLINE(misc-use-anonymous-namespace): argument-dependent lookup must find it.
static Reals scaled(Reals mantissa, const simd::math::Exponential<Reals>& e) {
  return mantissa.trace->can_scale ? mantissa.then(Operation::Scale, e.exponent.term)
                                   : simd::math::scaled<Reals>(mantissa, e);
}

namespace {

/// Of any dtype. Each function gives the index of its result's term.
using Bits = Traced<std::uint32_t>;
using Tracer = int (*)(const Meaning& meaning, const Bits* args);

template <MapOp op, typename T>
int trace_op(const Meaning& /*meaning*/, const Bits* args) {
  if constexpr (op == MapOp::Select) {
    return args[0].then(Operation::Choose, args[1].term, args[2].term).term;
  } else if constexpr (row_of(op).arity == 1) {
    return simd::on_vectors<op>(args[0].as<T>()).term;
  } else {
    return simd::on_vectors<op>(args[0].as<T>(), args[1].as<T>()).term;
  }
}

int trace_not(const Meaning& /*meaning*/, const Bits* args) { return Not(args[0].as<bool>()).term; }

int trace_shift(const Meaning& meaning, const Bits* args) {
  const Operation operation = meaning.op == MapOp::LeftShift    ? Operation::ShiftLeftBy
                              : meaning.operand == Dtype::Int32 ? Operation::ShiftRightSignedBy
                                                                : Operation::ShiftRightBy;
  return args[0].then(operation, args[1].term).term;
}

/// Both halves are exact, so only their sum is rounded.
int trace_unsigned_to_float(const Meaning& /*meaning*/, const Bits* args) {
  const Bits x = args[0];
  const auto half = [](Bits bits) { return bits.then<float>(Operation::WordsToFloats); };
  return MulAdd(half(ShiftRight<16>(x)), like(x, 0x1p16F), half(And(x, like(x, 0xffffU)))).term;
}

int trace_cast(const Meaning& meaning, const Bits* args) {
  const Bits x = args[0];
  const Reals real = as_floats(x);
  const bool is_integer = meaning.operand == Dtype::Int32;
  if (meaning.result == Dtype::Bool)
    return Not(is_integer ? Eq(x.as<int>(), like(x, 0)) : Eq(real, like(x, 0.0F))).term;
  if (is_integer) return x.then(Operation::WordsToFloats).term;
  if (meaning.operand == Dtype::Bool)
    return And(x, meaning.result == Dtype::Int32 ? like(x, 1U) : as_words(like(x, 1.0F))).term;
  if (meaning.result == Dtype::Int32) {  // It saturates.
    const Reals number = IfThenZeroElse(IsNaN(real), real);
    return Xor(number.then<bool>(Operation::FloatsToWords), Le(like(x, 0x1p31F), number)).term;
  }
  if (meaning.precision == Dtype::Float16) return x.then(Operation::RoundToFloat16).term;
  if (meaning.precision != Dtype::BFloat16) return x.term;
  const Bits rounded =
      meaning.has_short_nans ? simd::bfloat16_words<true>(real) : simd::bfloat16_words(real);
  return And(rounded, like(x, 0xffff0000U)).term;
}

template <MapOp op, typename T>
constexpr Tracer tracer_of() {
  if constexpr (op == MapOp::Select || simd::has_formula<op, T, Traced<T>>())
    return &trace_op<op, T>;
  return nullptr;
}

/// Null if the step cannot be assembled.
Tracer tracer_of(const Meaning& meaning) {
  const auto fits_lane = [](Dtype dtype) {
    return dtype == Dtype::Float32 || dtype == Dtype::Bool || is_half(dtype);
  };
  const Dtype operand = meaning.operand;
  using enum MapOp;
  const auto is_among = [&](std::initializer_list<MapOp> ops) {
    return std::ranges::find(ops, meaning.op) != ops.end();
  };
  if (meaning.op == Cast) {
    if (operand == Dtype::UInt32 && meaning.result == Dtype::Float32)
      return &trace_unsigned_to_float;
    const bool is_known =
        meaning.result == Dtype::Int32
            ? operand == Dtype::Bool || operand == Dtype::Float32
            : fits_lane(meaning.result) && (fits_lane(operand) || operand == Dtype::Int32);
    return is_known ? &trace_cast : nullptr;
  }
  if (operand == Dtype::Bool && meaning.op == BitwiseNot) return &trace_not;
  if ((operand == Dtype::Int32 || operand == Dtype::UInt32) && is_among({LeftShift, RightShift}))
    return &trace_shift;
  const bool is_as_int =
      operand == Dtype::Int32 || (operand == Dtype::Bool && is_among({BitwiseAnd, BitwiseOr})) ||
      (operand == Dtype::UInt32 && is_among({Add, Subtract, Multiply, Equal, NotEqual, BitwiseAnd,
                                             BitwiseOr, BitwiseXor, Select}));
  const bool is_as_float = operand == Dtype::Float32 ||
                           (operand == Dtype::Float64 && cost_of(meaning.op) <= cost_of(Divide));
  return visit_op(meaning.op, [&]<MapOp op>() HWY_ATTR {
    return is_as_int ? tracer_of<op, int>() : is_as_float ? tracer_of<op, float>() : nullptr;
  });
}

Bits load(Trace& trace, int port, Dtype dtype) {
  const Bits lanes = Bits{&trace, -1}.then(Operation::Load, -1, -1, port);
  if (dtype == Dtype::BFloat16) return ShiftLeft<16>(lanes);
  if (dtype != Dtype::Bool) return lanes;
  return (like(lanes, 0U) - lanes).then(Operation::ShiftRightSigned, -1, -1, 31);
}

void store(Bits x, int port, Dtype dtype) {
  if (dtype == Dtype::BFloat16) x = ShiftRight<16>(x);
  if (dtype == Dtype::Bool) x = ShiftRight<31>(x);
  x.then(Operation::Store, -1, -1, port);
}

}  // namespace
}  // namespace ferrule::detail::cpu::tracing
HWY_AFTER_NAMESPACE();

namespace ferrule::detail::cpu {

bool is_traceable(const Step& step) { return tracing::tracer_of(step.meaning) != nullptr; }

Ports ports_of(std::span<const Step> steps) {
  Ports ports;
  std::set<int> known;
  for (int at = 0; at < std::ssize(steps); ++at) {
    const Step& step = steps[at];
    for (int i = 0; i < step.arity; ++i) {
      const bool is_condition = step.meaning.op == MapOp::Select && i == 0;
      if (known.insert(step.args[i]).second)
        ports.all.push_back(
            {step.args[i], at, i, is_condition ? Dtype::Bool : step.meaning.operand});
    }
    known.insert(step.result);
  }
  ports.input_count = static_cast<int>(ports.all.size());
  for (int at = 0; at < std::ssize(steps); ++at) {
    const Step& step = steps[at];
    if (!step.is_local())
      ports.all.push_back({step.result, at, result_position, step.meaning.result});
  }
  return ports;
}

std::vector<Term> formula_of(std::span<const Step> steps, const Ports& ports, std::uint64_t uniform,
                             bool can_scale) {
  tracing::Trace trace{{}, can_scale};
  std::map<int, tracing::Bits> value_in;
  const auto read = [&](int held) {
    if (const auto found = value_in.find(held); found != value_in.end()) return found->second;
    int port = 0;
    while (ports.all[port].held != held) ++port;
    const tracing::Bits value = tracing::load(trace, port, ports.all[port].dtype);
    // One load of a uniform value serves all the vectors, which is cheaper than a register for it.
    if ((uniform >> port & 1) == 0) value_in[held] = value;
    return value;
  };
  for (const Step& step : steps) {
    std::array<tracing::Bits, 3> args{};
    for (int i = 0; i < step.arity; ++i) args[i] = read(step.args[i]);
    value_in[step.result] = {&trace, tracing::tracer_of(step.meaning)(step.meaning, args.data())};
  }
  // Last, as an output may take the place of an input.
  for (int port = ports.input_count; port < std::ssize(ports.all); ++port)
    tracing::store(value_in[ports.all[port].held], port, ports.all[port].dtype);
  return std::move(trace.terms);
}

}  // namespace ferrule::detail::cpu
