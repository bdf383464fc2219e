// Fused programs over many layouts, against an evaluation of one instruction at a time.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <limits>

#include "ferrule/scalar.h"
#include "kernels/harness.h"

namespace ferrule::detail::testing {
namespace {

using Values = std::vector<double>;

/// A random program with its operands and its right results. Its numbers are small and whole, so
/// sums are exact in any order.
class Trial {
 public:
  Trial(std::uint64_t seed, const Shape& shape, int reduced_rank)
      : random_(seed), shape_(shape), kept_(shape), reduced_rank_(reduced_rank) {
    std::fill(kept_.end() - reduced_rank, kept_.end(), 1);
    length_ = element_count(shape) / element_count(kept_);
    dtype_ = tested(random_.pick({Dtype::Float32, Dtype::Float32, Dtype::BFloat16, Dtype::Float16,
                                  Dtype::Int32, Dtype::Int64, Dtype::Float64}));
    int value = load(Level::Element);
    const int passes = reduced_rank > 0 ? random_.pick({1, 1, 1, 2, 3}) : 1;
    for (int round = 0; round < passes; ++round) {
      for (auto left = random_.between(0, 3); left > 0; --left) value = extend(value);
      if (reduced_rank == 0 || random_.one_in(4)) store(value);
      if (reduced_rank == 0) break;
      if (reduced_rank == 1 && random_.one_in(3)) store(arg_reduce(value));
      int total = reduce(value);
      if (random_.one_in(6)) total = binary(total, gather(total));
      if (random_.one_in(2))
        total = binary(total, random_.one_in(2) ? load(Level::Row) : scalar(3));
      const bool last = round + 1 == passes;
      const bool ends_in_rows = last && (passes == 1 || random_.one_in(2));
      if (ends_in_rows || random_.one_in(4)) store(total);
      if (ends_in_rows) break;
      value = binary(random_.one_in(2) ? value : 0, total);
      if (last) store(value);
    }
  }

  void check() {
    INFO(builder_.program.name(), " over ", to_string(shape_), ", ", reduced_rank_, " reduced");
    for_each_target([&] {
      for (const auto& [tensor, seed] : inputs_) {
        Random random(seed);
        tensor->fill(random, -4, 4);
      }
      run_program(builder_.program, operands_, reduced_rank_, scalars_);
      for (const auto& [tensor, value] : outputs_) {
        Tensor stored = *tensor;
        if (level(value) == Level::Row) stored.shape = kept_;
        REQUIRE(worst_difference(stored.values(), values_[value]) == 0);
        stored.fill(random_, 9, 9);
      }
    });
  }

 private:
  [[nodiscard]] Level level(int value) const { return builder_.program.code[value].level; }
  [[nodiscard]] Dtype dtype(int value) const { return builder_.program.code[value].dtype; }

  int record(int value, Values values) {
    values_.resize(value + 1);
    values_[value] = std::move(values);
    return value;
  }

  const Tensor& add_operand(Dtype type, Level at, bool is_input) {
    Strides strides = random_strides(random_, at == Level::Row ? kept_ : shape_, is_input);
    if (at == Level::Row) std::fill(strides.end() - reduced_rank_, strides.end(), 0);
    operands_.push_back(&tensors_.emplace_back(type, shape_, strides));
    return tensors_.back();
  }

  int load(Level at) {
    const Tensor& tensor = add_operand(dtype_, at, true);
    Random random(inputs_.emplace_back(&tensor, random_.bits()).second);
    tensor.fill(random, -4, 4);
    Tensor view = tensor;
    if (at == Level::Row) view.shape = kept_;
    const bool repeats = std::count(tensor.strides.begin(), tensor.strides.end(), 0) > 0;
    if (at == Level::Element && !repeats) reusable_.push_back(&tensor);
    return record(builder_.load(dtype_, at), view.values());
  }

  int scalar(double value, Dtype type) {
    scalars_.push_back(Scalar(value).cast(type).bits());
    return record(builder_.scalar(type), {value});
  }
  int scalar(double value) { return scalar(value, dtype_); }

  int index() {
    const auto offsets = add_operand(Dtype::Bool, Level::Element, true).offsets();
    const Dtype type = random_.pick({Dtype::Int32, Dtype::Int64});
    const int value = record(builder_.index(type), Values(offsets.begin(), offsets.end()));
    return map(MapOp::Cast, dtype_, {map(MapOp::Remainder, type, {value, scalar(5, type)})});
  }

  static double evaluate(MapOp op, const double* x) {
    switch (op) {
      case MapOp::Add: return x[0] + x[1];
      case MapOp::Subtract: return x[0] - x[1];
      case MapOp::Maximum: return x[0] > x[1] ? x[0] : x[1];
      case MapOp::Remainder: return x[0] - std::floor(x[0] / x[1]) * x[1];
      case MapOp::Less: return x[0] < x[1];
      case MapOp::Select: return x[0] != 0 ? x[1] : x[2];
      default: return x[0];
    }
  }

  int map(MapOp op, Dtype type, const std::vector<int>& args) {
    const auto is_scalar = [&](int arg) {
      return builder_.program.code[arg].opcode == Opcode::Scalar;
    };
    const bool rows = std::all_of(args.begin(), args.end(), [&](int arg) {
      return level(arg) == Level::Row || is_scalar(arg);
    });
    const std::int64_t count = element_count(rows ? kept_ : shape_);
    const double* sources[3] = {};
    std::int64_t repeats[3] = {};
    const std::size_t arity = args.size();
    for (std::size_t j = 0; j < arity; ++j) {
      sources[j] = values_[args[j]].data();
      repeats[j] = count / static_cast<std::int64_t>(values_[args[j]].size());
    }
    Values result(count);
    double* out = result.data();
    for (std::int64_t i = 0; i < count; ++i) {
      double x[3] = {};
      for (std::size_t j = 0; j < arity; ++j) x[j] = sources[j][i / repeats[j]];
      out[i] = evaluate(op, x);
      if (out[i] > 127 || out[i] < -127) out[i] = rounded(out[i], type);
    }
    return record(builder_.map(op, type, args, rows ? Level::Row : Level::Element),
                  std::move(result));
  }

  int binary(int a, int b) {
    if (random_.one_in(2)) std::swap(a, b);
    return map(random_.pick({MapOp::Add, MapOp::Subtract, MapOp::Maximum}), dtype_, {a, b});
  }

  int extend(int value) {
    switch (random_.between(0, 8)) {
      case 0: return binary(value, scalar(2));
      case 1: return binary(value, index());
      case 2: return binary(value, 0);
      case 3: {
        const Dtype other =
            tested(random_.pick({Dtype::Int16, Dtype::Float64, Dtype::Float32, dtype_}));
        return map(MapOp::Cast, dtype_, {map(MapOp::Cast, other, {value})});
      }
      case 4: {
        const int other = load(Level::Element);
        return map(MapOp::Select, dtype_,
                   {map(MapOp::Less, Dtype::Bool, {value, other}), other, 0});
      }
      case 5: store(value); return value;
      case 8: return binary(value, gather(value));
      default:
        return binary(value,
                      load(reduced_rank_ > 0 && random_.one_in(3) ? Level::Row : Level::Element));
    }
  }

  /// From a table of five, by indices that are often out of range.
  int gather(int value) {
    const int index = map(MapOp::Cast, random_.pick({Dtype::Int32, Dtype::Int64}), {value});
    Tensor& table = tensors_.emplace_back(dtype_, Shape{5});
    table.fill(random_, -4, 4);
    table.strides = Strides(shape_.size());
    table.indexed_axes = {{5, 1}};
    operands_.push_back(&table);
    Values result = values_[index];
    for (double& x : result)
      x = table.get(static_cast<std::int64_t>(std::clamp(x < 0 ? x + 5 : x, 0.0, 4.0)));
    return record(builder_.gather(dtype_, {index}, OutOfBounds::Ignore, level(index)), result);
  }

  int arg_reduce(int value) {
    const ArgReduceOp op = random_.pick({ArgReduceOp::ArgMax, ArgReduceOp::ArgMin});
    Values indices;
    for (auto row = values_[value].begin(); row != values_[value].end(); row += length_) {
      indices.push_back(
          static_cast<double>((op == ArgReduceOp::ArgMax ? std::max_element(row, row + length_)
                                                         : std::min_element(row, row + length_)) -
                              row));
    }
    return record(builder_.arg_reduce(op, value), indices);
  }

  int reduce(int value) {
    const ReduceOp op =
        dtype_ == Dtype::Float16 && length_ > 500
            ? ReduceOp::Max
            : random_.pick({ReduceOp::Sum, ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min});
    Values totals(element_count(kept_));
    const double* next = values_[value].data();
    for (double& total : totals) {
      total = *next++;
      for (std::int64_t i = 1; i < length_; ++i, ++next) {
        total = op == ReduceOp::Sum                        ? total + *next
                : (*next > total) == (op == ReduceOp::Max) ? *next
                                                           : total;
      }
      total = rounded(total, dtype_);
    }
    const int result = record(builder_.reduce(op, value), totals);
    return op == ReduceOp::Sum ? map(MapOp::Remainder, dtype_, {result, scalar(61)}) : result;
  }

  /// The output often takes the memory of an input.
  void store(int value) {
    if (level(value) == Level::Element && !reusable_.empty() && random_.one_in(2)) {
      std::swap(reusable_.back(), reusable_[random_.bits() % reusable_.size()]);
      operands_.push_back(reusable_.back());
      reusable_.pop_back();
    } else {
      add_operand(dtype(value), level(value), false);
    }
    outputs_.emplace_back(operands_.back(), value);
    builder_.store(value);
  }

  Random random_;
  Shape shape_;
  Shape kept_;
  int reduced_rank_;
  std::int64_t length_;
  Dtype dtype_;
  ProgramBuilder builder_;
  std::vector<Values> values_;
  std::deque<Tensor> tensors_;
  std::vector<const Tensor*> operands_;
  std::vector<const Tensor*> reusable_;
  std::vector<std::uint64_t> scalars_;
  std::vector<std::pair<const Tensor*, std::uint64_t>> inputs_;
  std::vector<std::pair<const Tensor*, int>> outputs_;
};

TEST_CASE("random programs are right in every layout") {
  for (int seed = 0; seed < rounds(1200, 80); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    Shape shape;
    std::int64_t room = random.one_in(60) ? 200000 : 5000;
    for (auto rank = random.between(1, 4); rank > 0; --rank) {
      const std::int64_t size =
          std::min(room, random.pick<std::int64_t>(
                             {1, 2, 3, 5, 16, 17, 33, 70, 200, 257, 400, 650, 1100, 4099, 70001}));
      shape.insert(shape.begin() + random.bits() % (shape.size() + 1), size);
      room /= size;
    }
    Trial(random.bits(), shape, static_cast<int>(random.bits() % shape.size())).check();
  }
}

TEST_CASE("reductions that are split over threads are right") {
  std::uint64_t seed = 0;
  for (const Shape& shape : {Shape{1, 200003}, Shape{3, 70001}, Shape{300, 701}}) {
    for (int round = 0; round < 3; ++round) Trial(++seed, shape, 1).check();
  }
}

TEST_CASE("programs with a short last axis are right") {
  std::uint64_t seed = 100;
  for (const Shape& shape :
       {Shape{2, 8, 70, 4}, Shape{3, 32, 9, 10}, Shape{90, 3, 3}, Shape{200, 3, 4}}) {
    for (int round = 0; round < rounds(24, 3); ++round) Trial(++seed, shape, round % 3).check();
  }
}

Tensor reduced(ReduceOp op, const Tensor& x) {
  ProgramBuilder builder;
  builder.store(builder.reduce(op, builder.load(x.dtype)));
  Tensor out(x.dtype, x.shape, {1, 0});
  run_program(builder.program, {&x, &out}, 1);
  return out;
}

TEST_CASE("long CPU sums keep their small terms" * doctest::skip(on_gpu())) {
  constexpr std::int64_t length = 1 << 24;
  // A stride of 0 repeats the terms, along rows and across them.
  for (const Strides& strides : {Strides{0, 0}, Strides{1, 0}}) {
    const Tensor x(Dtype::Float32, {2, length}, strides);
    Random random(0);
    x.fill(random, 1, 1, 0.1);
    for_each_target([&] {
      CHECK(reduced(ReduceOp::Sum, x).get(1) == doctest::Approx(0.1 * length).epsilon(1e-6));
    });
  }
}

TEST_CASE("reductions take each of their dtypes, and NaN wins wherever it is") {
  for (const DtypeRow& type : dtype_table) {
    if (!is_tested(type.dtype)) continue;
    for (const Strides& strides : {Strides{131, 1}, Strides{1, 131}}) {
      INFO(std::string(type.name), " with a stride of ", strides[1]);
      // Each row is all ones but for its element on the diagonal.
      const Tensor x(type.dtype, {131, 131}, strides);
      const auto all_are = [&](ReduceOp op, double diagonal, double expected) {
        for (std::int64_t i = 0; i < 131; ++i) x.set(i * 132, diagonal);
        Tensor out = reduced(op, x);
        out.shape[1] = 1;
        return worst_difference(out.values(), Values(131, rounded(expected, type.dtype))) == 0;
      };
      Random random(0);
      x.fill(random, 1, 1);
      for_each_target([&] {
        if (type.size_bytes >= 4 || is_half(type.dtype)) {
          CHECK(all_are(ReduceOp::Sum, 3, 133));
          CHECK(all_are(ReduceOp::Product, 3, 3));
        }
        if (type.dtype == Dtype::Complex64) return;
        CHECK(all_are(ReduceOp::Max, 3, 3));
        CHECK(all_are(ReduceOp::Min, 0, 0));
        if (!is_floating(type.dtype)) return;
        const double nan = std::numeric_limits<double>::quiet_NaN();
        CHECK(all_are(ReduceOp::Max, nan, nan));
        CHECK(all_are(ReduceOp::Min, nan, nan));
      });
    }
  }
}

TEST_CASE("fusing changes no bit") {
  using enum MapOp;
  for (const Dtype dtype : {Dtype::Float32, Dtype::BFloat16, Dtype::Float16}) {
    Random random(2);
    const Tensor x(dtype, {1031});
    x.fill(random, -3000, 3000, 0.001);
    for_each_target([&] {
      ProgramBuilder fused;
      int value = fused.load(dtype);
      // One op at a time, each into the other direction, so that elements change their lanes.
      Tensor stepwise = x;
      for (const MapOp op : {Multiply, Add, Sin, Exp, Power, Tanh, Divide, Erf, Log1p}) {
        const bool binary = row_of(op).arity == 2;
        value = fused.map(op, dtype, binary ? std::vector{value, 0} : std::vector{value});
        ProgramBuilder single;
        std::vector<int> args{single.load(dtype)};
        if (binary) args.push_back(single.load(dtype));
        single.store(single.map(op, dtype, args));
        const Tensor next(dtype, x.shape, {-stepwise.strides[0]});
        run_program(single.program, binary ? std::vector<const Tensor*>{&stepwise, &x, &next}
                                           : std::vector<const Tensor*>{&stepwise, &next});
        stepwise = next;
      }
      fused.store(value);
      const Tensor out(dtype, x.shape);
      run_program(fused.program, {&x, &out});
      CHECK(worst_difference(out.values(), stepwise.values()) == 0);
    });
  }
}

TEST_CASE("a program may have the most operands, instructions and axes") {
  const Dtype dtype = tested(Dtype::Float64);
  Shape shape(max_rank, 1);
  shape[3] = 5;
  shape[20] = 3;
  shape[max_rank - 1] = 700;
  Random random(3);
  const Tensor x(dtype, shape);
  x.fill(random, -4, 4);
  const Tensor out(dtype, shape);
  ProgramBuilder builder;
  std::vector<int> values(max_program_operands - 1);
  for (int& value : values) value = builder.load(dtype);
  while (values.size() < max_program_instructions / 2) {
    values.push_back(builder.map(MapOp::Abs, dtype, {values.back()}));
  }
  int total = values.back();
  for (std::size_t i = 0; i + 1 < values.size(); ++i) {
    total = builder.map(MapOp::Add, dtype, {total, values[i]});
  }
  builder.store(total);
  std::vector<const Tensor*> operands(max_program_operands, &x);
  operands.back() = &out;
  run_program(builder.program, operands);
  Values expected = x.values();
  for (double& value : expected) value = 23 * value + 57 * std::abs(value);
  CHECK(worst_difference(out.values(), expected) == 0);
}

}  // namespace
}  // namespace ferrule::detail::testing
