// Assembled strips against the interpreter's loops, which map_ops_test.cpp holds to the right
// values.
#include <doctest/doctest.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <limits>

#include "ferrule/scalar.h"
#include "kernels/cpu/elementwise/assembly/assembled_strip.h"
#include "kernels/harness.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail::testing {
namespace {

using enum MapOp;

constexpr std::array unary_ops{Abs,   Negative, Sign,  Floor, Ceil, Round,  Sqrt,
                               Rsqrt, Exp,      Expm1, Tanh,  Erf,  Sigmoid};
constexpr std::array binary_ops{Add, Subtract, Multiply, Divide, Maximum, Minimum};
constexpr std::array relations{Equal, NotEqual, Less, LessEqual};
constexpr std::array float_dtypes{Dtype::Float32, Dtype::BFloat16, Dtype::Float16};

/// A program with operands that hold numbers of every size, and those at which functions change.
class Trial {
 public:
  Trial(std::uint64_t seed, const Shape& shape) : random(seed), shape_(shape) {}

  int load(Dtype dtype, bool is_uniform = false) {
    Strides strides = is_uniform ? Strides(shape_.size(), 0) : contiguous_strides(shape_);
    if (!is_uniform && shape_.size() > 1)
      strides = random.pick<Strides>({strides, {shape_[1] + 3, 1}, {0, 1}, {1, 0}});
    const Tensor& tensor = tensors_.emplace_back(dtype, shape_, strides);
    for (const std::int64_t offset : tensor.offsets()) {
      tensor.set(offset, dtype == Dtype::Bool ? static_cast<double>(random.between(0, 1)) : draw());
      if (dtype != Dtype::Bool && random.one_in(4)) {
        const std::uint64_t bits = random.bits();
        std::memcpy(tensor.address(offset), &bits, size_of(dtype));
      }
    }
    operands_.push_back({tensor.location(), strides});
    return builder.load(dtype);
  }

  /// Rows start anywhere in their cache lines.
  void store(int value) {
    Strides strides = contiguous_strides(shape_);
    strides[0] += shape_.size() > 1 && random.one_in(3) ? 1 : 0;
    outputs_.push_back(&tensors_.emplace_back(dtype_of(value), shape_, strides));
    operands_.push_back({outputs_.back()->location(), strides});
    operands_.back().data.is_cold = random.one_in(2);
    builder.store(value);
  }

  [[nodiscard]] Dtype dtype_of(int value) const { return builder.program.code[value].dtype; }
  int cast(int value, Dtype dtype) { return builder.map(Cast, dtype, {value}); }

  void check(int fewest_lanes = 8) {
    INFO(builder.program.name(), " over ", to_string(shape_));
    for_each_target([&] {
      if (cpu::vector_lanes() < fewest_lanes) return;
      const std::vector<double> expected = run(false);
      const std::uint64_t loops_before = cpu::assembled_loop_count();
      const std::vector<double> actual = run(true);
      REQUIRE(cpu::assembled_loop_count() > loops_before);
      const auto same = [](double a, double b) {
        return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
      };
      REQUIRE(std::ranges::equal(actual, expected, same));
    });
  }

  Random random;
  ProgramBuilder builder;

 private:
  double draw() {
    constexpr double infinity = std::numeric_limits<double>::infinity();
    const double sign = random.pick({1.0, -1.0});
    if (random.one_in(8))
      return sign * random.pick({0.0, 1.0, 4.0, 10.0, 88.7, 103.9, 1e-40, infinity, std::nan("")});
    return sign * std::ldexp(static_cast<double>(random.between(1, 1 << 24)),
                             static_cast<int>(random.between(-28, -17)));
  }

  std::vector<double> run(bool assembles) {
    for (const Tensor* output : outputs_) output->fill(random, 0, 1);
    const bool was_on = cpu::set_assembling(assembles);
    run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
      kernels.fused(builder.program)->encode(encoder, {shape_, 0, operands_, {}});
    });
    cpu::set_assembling(was_on);
    std::vector<double> all;
    for (const Tensor* output : outputs_) {
      REQUIRE(output->guards_are_whole());
      std::ranges::copy(output->values(), std::back_inserter(all));
    }
    return all;
  }

  Shape shape_;
  std::deque<Tensor> tensors_;
  std::vector<const Tensor*> outputs_;
  std::vector<FusedOperand> operands_;
};

/// Its values stay alive for long, as each is used at random and all that are left at the end.
void write_random_program(Trial& trial, bool is_mixed) {
  Random& random = trial.random;
  ProgramBuilder& builder = trial.builder;
  const auto among = [&](const auto& all) { return all[random.bits() % all.size()]; };
  const Dtype dtype = among(float_dtypes);
  std::vector<int> values{trial.load(dtype)};
  for (auto left = random.between(0, 5); left > 0; --left)
    values.push_back(trial.cast(trial.load(among(float_dtypes), random.one_in(3)), dtype));
  for (auto left = random.between(1, is_mixed ? 7 : 14); left > 0; --left) {
    const int a = among(values);
    const int b = among(values);
    if (random.one_in(5)) {
      int mask = builder.map(among(relations), Dtype::Bool, {a, b});
      if (random.one_in(2)) mask = builder.map(BitwiseNot, Dtype::Bool, {mask});
      if (random.one_in(3)) {
        const int other = trial.cast(among(values), Dtype::Bool);
        mask = builder.map(random.pick({BitwiseAnd, BitwiseOr}), Dtype::Bool, {mask, other});
      }
      values.push_back(random.one_in(3) ? trial.cast(mask, dtype)
                                        : builder.map(Select, dtype, {mask, b, among(values)}));
    } else {
      values.push_back(random.one_in(3) ? builder.map(among(unary_ops), dtype, {a})
                                        : builder.map(among(binary_ops), dtype, {a, b}));
    }
    // These go to strips of their own.
    if (is_mixed && random.one_in(3))
      values.back() = builder.map(random.pick({Cos, Log, Sin}), dtype, {values.back()});
    if (is_mixed && random.one_in(6))
      values.push_back(trial.cast(trial.cast(trial.cast(a, Dtype::Float64), Dtype::Bool), dtype));
    if (random.one_in(4)) trial.store(trial.cast(values.back(), among(float_dtypes)));
  }
  int total = values.back();
  for (const int value : values) total = builder.map(Subtract, dtype, {value, total});
  trial.store(total);
}

bool is_skipped() { return !cpu::has_assembler || on_gpu(); }

void check_op(MapOp op, Dtype operand, Dtype result) {
  Trial trial(static_cast<std::uint64_t>(op), {5003});
  std::vector<int> args(row_of(op).arity);
  for (int& arg : args)
    arg = trial.load(op == Select && &arg == args.data() ? Dtype::Bool : operand);
  trial.store(trial.builder.map(op, result, args));
  trial.check(operand == Dtype::Float64 ? 16 : 8);
}

TEST_CASE("each assembled op gives the bits of its loop" * doctest::skip(is_skipped())) {
  for (const Dtype dtype : {Dtype::Float32, Dtype::BFloat16, Dtype::Float16, Dtype::Int32}) {
    for (const MapOp op : unary_ops) {
      if (dtype != Dtype::Int32 || op == Abs || op == Negative) check_op(op, dtype, dtype);
    }
    for (const MapOp op : binary_ops) {
      if (dtype != Dtype::Int32 || op != Divide) check_op(op, dtype, dtype);
    }
    for (const MapOp op : relations) check_op(op, dtype, Dtype::Bool);
    check_op(Select, dtype, dtype);
    check_op(Cast, Dtype::Bool, dtype);
    for (const Dtype result :
         {Dtype::Float32, Dtype::BFloat16, Dtype::Float16, Dtype::Int32, Dtype::Bool}) {
      if (result != dtype) check_op(Cast, dtype, result);
    }
  }
}

TEST_CASE("so do the ops on bits, and those on doubles" * doctest::skip(is_skipped())) {
  for (const Dtype dtype : {Dtype::Int32, Dtype::UInt32}) {
    for (const MapOp op : {Multiply, BitwiseAnd, BitwiseOr, BitwiseXor, LeftShift, RightShift})
      check_op(op, dtype, dtype);
  }
  check_op(Cast, Dtype::UInt32, Dtype::Float32);
  for (const MapOp op : {Abs, Negative, Sign, Floor, Round, Sqrt, Rsqrt, Select})
    check_op(op, Dtype::Float64, Dtype::Float64);
  for (const MapOp op : binary_ops) check_op(op, Dtype::Float64, Dtype::Float64);
  for (const MapOp op : relations) check_op(op, Dtype::Float64, Dtype::Bool);
}

TEST_CASE("assembled programs give the bits of interpreted ones" * doctest::skip(is_skipped())) {
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    Trial trial(seed, random.pick<Shape>({{random.between(256, 5000)},
                                          {random.between(2, 7), random.between(256, 400)},
                                          {random.between(16, 40), random.between(16, 100)}}));
    write_random_program(trial, seed % 2 == 1);
    trial.check();
  }
}

}  // namespace
}  // namespace ferrule::detail::testing
