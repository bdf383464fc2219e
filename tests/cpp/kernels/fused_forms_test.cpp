// Fused programs in layouts that are large or regular enough for each of a GPU's forms of kernel.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <limits>
#include <numeric>

#include "kernels/harness.h"
#include "kernels/launches/reduce.h"

namespace ferrule::detail::testing {
namespace {

using Values = std::vector<double>;
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// A program with its launch. Its operands are aligned as arrays are.
class Bench {
 public:
  explicit Bench(const Shape& domain, int reduced_rank = 0)
      : launch{domain, reduced_rank, {}, {}} {}

  /// Room for so many elements, which are whole numbers.
  const Tensor& memory(Dtype dtype, std::int64_t count, std::int64_t low, std::int64_t high) {
    const Tensor& tensor = tensors_.emplace_back(dtype, Shape{count + 16});
    tensor.fill(random_, low, high);
    return tensor;
  }
  static std::int64_t start(const Tensor& tensor) { return 16 / size_of(tensor.dtype) - 1; }
  static double get(const Tensor& tensor, std::int64_t at) {
    return tensor.get(start(tensor) + at);
  }
  static void set(const Tensor& tensor, std::int64_t at, double x) {
    tensor.set(start(tensor) + at, x);
  }
  static Location first(const Tensor& tensor) {
    return tensor.location() + start(tensor) * size_of(tensor.dtype);
  }
  [[nodiscard]] Values values(const Tensor& tensor, const Strides& strides) const {
    Values result;
    for (const std::int64_t at : offsets_over(launch.shape, strides))
      result.push_back(get(tensor, at));
    return result;
  }
  static Values leading(const Tensor& tensor, std::size_t count) {
    Values result(count);
    for (std::size_t i = 0; i < count; ++i) result[i] = get(tensor, i);
    return result;
  }

  InstructionId add(const Instruction& instruction) {
    program.code.push_back(instruction);
    return static_cast<InstructionId>(program.code.size() - 1);
  }
  InstructionId add(Instruction instruction, const Tensor& tensor, const Strides& strides,
                    std::span<const IndexedAxis> axes = {}, Location faults = {}) {
    instruction.dtype = tensor.dtype;
    instruction.slot = static_cast<std::int16_t>(program.operand_count++);
    operands.push_back({first(tensor), strides, 0, axes, faults});
    launch.operands = operands;
    return add(instruction);
  }
  InstructionId load(const Tensor& tensor, const Strides& strides, Level level = Level::Element) {
    return add({.level = level}, tensor, strides);
  }
  InstructionId map(MapOp op, InstructionId a, InstructionId b = -1) {
    const Level level = std::min(program.code[a].level, program.code[b < 0 ? a : b].level);
    return add({.opcode = Opcode::Map,
                .dtype = program.code[a].dtype,
                .level = level,
                .map_op = op,
                .args = {a, b}});
  }
  InstructionId reduce(ReduceOp op, InstructionId x) {
    return add({.opcode = Opcode::Reduce,
                .dtype = program.code[x].dtype,
                .level = Level::Row,
                .reduce_op = op,
                .args = {x}});
  }
  [[nodiscard]] Strides row_strides() const {
    Strides strides =
        contiguous_strides(Shape(launch.shape.begin(), launch.shape.end() - launch.reduced_rank));
    strides.resize(launch.shape.size(), 0);
    return strides;
  }
  /// Densely.
  const Tensor& store(InstructionId value) {
    const Instruction source = program.code[value];
    const Tensor& out = memory(source.dtype, element_count(launch.shape), 9, 9);
    add({.opcode = Opcode::Store, .level = source.level, .args = {value}}, out,
        source.level == Level::Row ? row_strides() : contiguous_strides(launch.shape));
    return out;
  }

  void run() const {
    run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
      kernels.fused(program)->encode(encoder, launch);
    });
    for (const Tensor& tensor : tensors_) REQUIRE(tensor.guards_are_whole());
  }

  Program program;
  std::vector<FusedOperand> operands;
  FusedLaunch launch;

 private:
  Random random_{1};
  std::deque<Tensor> tensors_;
};

TEST_CASE("a transposition may have a short axis") {
  Bench bench({3, 5, 1203});
  const Tensor& x = bench.memory(Dtype::Float32, 15 * 1203, -9, 9);
  const Tensor& out = bench.store(bench.load(x, {5 * 1203, 1, 5}));
  bench.run();
  CHECK(worst_difference(Bench::leading(out, 15 * 1203), bench.values(x, {5 * 1203, 1, 5})) == 0);
}

TEST_CASE("operands may broadcast along short and odd axes") {
  for (const Dtype dtype : {Dtype::Float32, Dtype::BFloat16}) {
    for (const Shape& shape : {Shape{3, 2001, 3}, Shape{70, 32, 10}, Shape{2003, 3, 3}}) {
      INFO(to_string(shape));
      Bench bench(shape);
      const Tensor& x = bench.memory(dtype, element_count(shape), -9, 9);
      const Strides layouts[] = {contiguous_strides(shape),
                                 {0, 0, 1},
                                 {shape[1], 1, 0},
                                 {1, shape[0], shape[0] * shape[1]}};
      Values expected(element_count(shape));
      InstructionId sum = -1;
      for (const Strides& strides : layouts) {
        const InstructionId term = bench.load(x, strides);
        sum = sum < 0 ? term : bench.map(MapOp::Add, sum, term);
        std::ranges::transform(expected, bench.values(x, strides), expected.begin(), std::plus());
      }
      const Tensor& out = bench.store(sum);
      bench.run();
      CHECK(worst_difference(Bench::leading(out, expected.size()), expected) == 0);
    }
  }
}

struct RowsLayout {
  Shape shape;
  Strides strides;
  int reduced_rank = 1;

  [[nodiscard]] std::int64_t length() const {
    return element_count(Shape(shape.end() - reduced_rank, shape.end()));
  }
};

const RowsLayout rows_layouts[] = {
    {{7, 300}, {300, 1}},
    {{1, 40001}, {40001, 1}},
    {{6001, 3}, {3, 1}},
    {{21, 201, 10}, {2010, 10, 1}},
    {{263, 1001}, {1001, 1}},
    {{72, 19}, {1, 72}},
    {{16, 3000}, {1, 16}},
    {{7, 3001}, {1, 7}},
    {{2, 4, 300, 10}, {12000, 10, 40, 1}, 2},  // GroupNorm, with channels last.
    {{11, 40, 49}, {49, 539, 1}, 2},           // BatchNorm, with channels first.
    {{5, 70, 49}, {49, 245, 1}, 2},
    {{50, 3, 120}, {3, 1, 150}},
};

TEST_CASE("several reductions of one pass share any layout") {
  for (const RowsLayout& layout : rows_layouts) {
    INFO(to_string(layout.shape));
    Bench bench(layout.shape, layout.reduced_rank);
    const std::int64_t length = layout.length();
    const std::int64_t rows = element_count(layout.shape) / length;
    const Tensor& x = bench.memory(Dtype::Float32, rows * length, -7, 7);
    const Tensor& shift = bench.memory(Dtype::Float32, rows, 1000, 1003);
    const InstructionId term = bench.map(MapOp::Add, bench.load(x, layout.strides),
                                         bench.load(shift, bench.row_strides(), Level::Row));
    const InstructionId top = bench.reduce(ReduceOp::Max, term);
    const auto online = [&](Opcode opcode) {
      return bench.add({.opcode = opcode, .level = Level::Row, .args = {term, top}});
    };
    const Tensor* outs[] = {&bench.store(top), &bench.store(online(Opcode::SumOfExponentials)),
                            &bench.store(online(Opcode::SumOfSquares))};
    bench.run();
    const Values values = bench.values(x, layout.strides);
    double worst = 0;
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::span<const double> own(&values[row * length], length);
      const double max = std::ranges::max(own);
      double expected[] = {max + Bench::get(shift, row), 0, 0};
      for (const double value : own) {
        expected[1] += std::exp(value - max);
        expected[2] += (value - max) * (value - max);
      }
      for (int i = 0; i < 3; ++i) {
        const double error = std::abs(Bench::get(*outs[i], row) - expected[i]) / (expected[i] + 1);
        worst = error <= worst ? worst : error;
        REQUIRE(worst < 2e-5);
      }
    }
  }
}

TEST_CASE("online sums give what they would as written for infinities and NaN") {
  const Values specials[] = {{-infinity}, {infinity}, {not_a_number}, {infinity, -infinity}};
  for (const Strides& strides : {Strides{9000, 1}, Strides{1, 20}}) {
    Bench bench({20, 9000}, 1);
    const Tensor& x = bench.memory(Dtype::Float32, 180000, 1, 1);
    const Tensor& centres = bench.memory(Dtype::Float32, 20, 1, 1);
    for (std::int64_t row = 0; row < 20; ++row) {
      // Rows 16 on are all -inf. Odd ones have a stand-in for a centre that is not finite.
      const Values special = row < 16 ? specials[row / 4] : Values(9000, -infinity);
      const std::int64_t first = row % 4 < 2 || row >= 16 ? 0 : 4321;
      for (std::size_t i = 0; i < special.size(); ++i)
        Bench::set(x, row * strides[0] + (first + i) * strides[1], special[i]);
      if (row % 2 == 0 && row >= 4) Bench::set(centres, row, special[0]);
    }
    const Arguments args{bench.load(x, strides), bench.load(centres, {1, 0}, Level::Row)};
    const Tensor& powers = bench.store(
        bench.add({.opcode = Opcode::SumOfExponentials, .level = Level::Row, .args = args}));
    const Tensor& squares =
        bench.store(bench.add({.opcode = Opcode::SumOfSquares, .level = Level::Row, .args = args}));
    bench.run();
    Values expected_powers(20);
    Values expected_squares(20);
    const Values values = bench.values(x, strides);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double difference = values[i] - Bench::get(centres, i / 9000);
      expected_powers[i / 9000] += std::exp(difference);
      expected_squares[i / 9000] += difference * difference;
    }
    CHECK(worst_difference(Bench::leading(powers, 20), expected_powers) == 0);
    CHECK(worst_difference(Bench::leading(squares, 20), expected_squares) == 0);
  }
}

TEST_CASE("an argmax picks from its own row in any layout, and no part of it reports a fault") {
  for (const RowsLayout& layout : rows_layouts) {
    if (layout.shape.size() > 2) continue;
    INFO(to_string(layout.shape));
    Bench bench(layout.shape, 1);
    const auto [rows, length] = std::pair(layout.shape[0], layout.shape[1]);
    const Tensor& x = bench.memory(Dtype::BFloat16, rows * length, -99, 99);
    const Tensor& faults = bench.memory(Dtype::Int64, 1, 0, 0);
    Bench::set(x, (length - 2) * layout.strides[1], 100);
    const InstructionId winner = bench.add({.opcode = Opcode::ArgReduce,
                                            .dtype = Dtype::UInt32,
                                            .level = Level::Row,
                                            .args = {bench.load(x, layout.strides)}});
    const IndexedAxis axes[] = {{length, layout.strides[1]}};
    const Tensor& places = bench.store(winner);
    const Tensor& picked =
        bench.store(bench.add({.opcode = Opcode::Gather,
                               .level = Level::Row,
                               .out_of_bounds = OutOfBounds::Raise,
                               .args = {winner}},
                              x, {layout.strides[0], 0}, axes, Bench::first(faults)));
    bench.run();
    const Values values = bench.values(x, layout.strides);
    for (std::int64_t row = 0; row < rows; ++row) {
      const double* best = std::max_element(&values[row * length], &values[row * length] + length);
      REQUIRE(Bench::get(places, row) == best - &values[row * length]);
      REQUIRE(Bench::get(picked, row) == *best);
    }
    CHECK(Bench::get(faults, 0) == 0);
  }
}

TEST_CASE("a softmax is right in any layout, however long its rows") {
  for (const RowsLayout& layout : rows_layouts) {
    INFO(to_string(layout.shape));
    Bench bench(layout.shape, layout.reduced_rank);
    const Tensor& x = bench.memory(Dtype::Float32, element_count(layout.shape), -4, 4);
    const InstructionId value = bench.load(x, layout.strides);
    const InstructionId power = bench.map(
        MapOp::Exp, bench.map(MapOp::Subtract, value, bench.reduce(ReduceOp::Max, value)));
    const Tensor& out =
        bench.store(bench.map(MapOp::Divide, power, bench.reduce(ReduceOp::Sum, power)));
    bench.operands.back().strides = layout.strides;
    bench.run();
    Values expected = bench.values(x, layout.strides);
    for (double& each : expected) each = std::exp(each);
    for (auto row = expected.begin(); row != expected.end(); row += layout.length()) {
      const double sum = std::accumulate(row, row + layout.length(), 0.0);
      std::for_each(row, row + layout.length(), [&](double& each) { each /= sum; });
    }
    CHECK(worst_difference(bench.values(out, layout.strides), expected) <
          2e-5 * std::ranges::max(expected));
  }
}

TEST_CASE("a reduction may have only operands that broadcast") {
  for (const Shape& shape : {Shape{70, 61, 3}, Shape{1, 16400, 35}}) {
    const std::int64_t length = shape[2];
    Bench bench(shape, 1);
    const Tensor& x = bench.memory(Dtype::Float32, shape[1] * length, -9, 9);
    const Strides strides[] = {{length, 0, 1}, {0, 2, 0}};
    const InstructionId first = bench.load(x, strides[0]);
    const Tensor& out = bench.store(
        bench.reduce(ReduceOp::Sum, bench.map(MapOp::Maximum, first, bench.load(x, strides[1]))));
    bench.run();
    const Values a = bench.values(x, strides[0]);
    const Values b = bench.values(x, strides[1]);
    Values expected(shape[0] * shape[1]);
    for (std::size_t i = 0; i < a.size(); ++i) expected[i / length] += std::max(a[i], b[i]);
    CHECK(worst_difference(Bench::leading(out, expected.size()), expected) == 0);
  }
}

TEST_CASE("gathered rows are summed") {
  constexpr std::int64_t width = 8;
  Bench bench({width, 300}, 1);
  const Tensor& table = bench.memory(Dtype::Float32, 20 * width, -9, 9);
  const Tensor& picks = bench.memory(Dtype::Int32, 300, 0, 19);
  const IndexedAxis axes[] = {{20, width}};
  const InstructionId item = bench.add(
      {.opcode = Opcode::Gather, .args = {bench.load(picks, {0, 1})}}, table, {1, 0}, axes);
  const Tensor& out = bench.store(bench.reduce(ReduceOp::Sum, item));
  bench.run();
  Values expected(width);
  for (std::int64_t i = 0; i < 300 * width; ++i)
    expected[i % width] += Bench::get(
        table, static_cast<std::int64_t>(Bench::get(picks, i / width)) * width + i % width);
  CHECK(worst_difference(Bench::leading(out, width), expected) == 0);
}

TEST_CASE("scatters count every update, however they collide") {
  struct Case {
    std::int64_t count, rows, width, used_rows;
    Dtype dtype = Dtype::Float32;
    ScatterOp op = ScatterOp::Sum;
  };
  for (const Case& c : {Case{5000, 10, 1, 10},
                        {20000, 100000, 1, 2},
                        {66000, 100000, 1, 5000},
                        {2100, 5000, 32, 300},
                        {66000, 2000, 1, 3, Dtype::Int32},
                        {700, 12, 32, 12},
                        {300, 9000, 4, 1},
                        {40, 50, 260, 5},
                        {6000, 5000, 3, 40},
                        {6000, 7, 3, 7, Dtype::Int32, ScatterOp::Max},
                        {33, 70, 6, 4, Dtype::Float32, ScatterOp::Max}}) {
    INFO(c.count, " rows of ", c.width, " into ", c.rows);
    Bench bench({c.count, c.width});
    const Tensor& table = bench.memory(c.dtype, c.rows * c.width, -9, 9);
    const Tensor& items = bench.memory(c.dtype, c.count * c.width, -20, 20);
    const Tensor& picks = bench.memory(Dtype::Int64, c.count, 0, c.used_rows - 1);
    const Tensor& faults = bench.memory(Dtype::Int64, 1, 0, 0);
    Bench::set(picks, 3, c.rows + 5);
    if (c.width == 1) bench.launch.shape = {c.count};
    const auto over = [&](std::int64_t a, std::int64_t b) {
      return c.width == 1 ? Strides{a} : Strides{a, b};
    };
    const IndexedAxis axes[] = {{c.rows, c.width}};
    const Arguments args{bench.load(items, over(c.width, 1)), bench.load(picks, over(1, 0))};
    bench.add({.opcode = Opcode::Scatter,
               .scatter_op = c.op,
               .out_of_bounds = OutOfBounds::Raise,
               .args = args},
              table, over(0, 1), axes, Bench::first(faults));
    Values expected = Bench::leading(table, c.rows * c.width);
    for (std::int64_t i = 0; i < c.count * c.width; ++i) {
      if (i / c.width == 3) continue;
      double& total = expected[static_cast<std::int64_t>(Bench::get(picks, i / c.width)) * c.width +
                               i % c.width];
      const double item = Bench::get(items, i);
      total = c.op == ScatterOp::Sum ? total + item : std::max(total, item);
    }
    bench.run();
    CHECK(worst_difference(Bench::leading(table, expected.size()), expected) == 0);
    CHECK(Bench::get(faults, 0) == c.rows + 5);
  }
}

TEST_CASE("a scan takes a prologue, or runs in place after it") {
  for (const ScanShape& shape : {ScanShape{.outer = 5, .length = 72},
                                 {.outer = 2, .length = 20001},
                                 {.reverse = true, .outer = 3, .length = 37},
                                 {.reverse = true, .outer = 3, .length = 1003},
                                 {.outer = 2, .length = 19, .inner = 6}}) {
    const std::int64_t line = shape.length * shape.inner;
    Bench bench({shape.outer, line});
    const Tensor& x = bench.memory(Dtype::Float32, shape.outer * line, -4, 4);
    const InstructionId value = bench.load(x, {line, 1});
    const Tensor& out = bench.store(bench.map(MapOp::Multiply, value, bench.load(x, {1, 0})));
    run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
      const auto kernel = kernels.fused(bench.program);
      const ScanLaunch launch{shape, Bench::first(out), Bench::first(out)};
      if (kernels.scan_with_prologue(encoder, launch, {*kernel, bench.launch, 2})) return;
      kernel->encode(encoder, bench.launch);
      kernels.scan(encoder, launch);
    });
    Values expected(shape.outer * line);
    for (std::int64_t n = 0; n < std::ssize(expected); ++n) {
      const std::int64_t i = shape.reverse ? std::ssize(expected) - 1 - n : n;
      expected[i] = Bench::get(x, i) * Bench::get(x, i / line);
      if (n % line >= shape.inner)
        expected[i] += expected[shape.reverse ? i + shape.inner : i - shape.inner];
    }
    CHECK(worst_difference(Bench::leading(out, expected.size()), expected) == 0);
  }
}

TEST_CASE("launches that are encoded together each keep their own layout") {
  for (const std::int64_t width : {3, 64}) {
    Bench bench({6000, width});
    const Tensor& x = bench.memory(Dtype::Float32, 6000 * width, -9, 9);
    const InstructionId value = bench.load(x, {width, 1});
    const Tensor& out = bench.store(bench.map(MapOp::Add, value, bench.load(x, {1, 0})));
    // The rows from 400 on are one launch. Before them each column is one, or each row.
    std::deque<std::vector<FusedOperand>> operands;
    std::vector<FusedLaunch> launches;
    const auto add_box = [&](const Shape& shape, std::int64_t row, std::int64_t column,
                             int first_axis) {
      std::vector<FusedOperand>& box = operands.emplace_back(bench.operands);
      for (FusedOperand& operand : box) {
        operand.data = operand.data + 4 * (row * operand.strides[0] + column * operand.strides[1]);
        operand.strides =
            Strides(&operand.strides[first_axis], &operand.strides[first_axis] + shape.size());
      }
      launches.push_back({shape, 0, box, {}});
    };
    for (std::int64_t column = 0; column < width; ++column) add_box({4}, 0, column, 0);
    add_box({5600, width}, 400, 0, 0);
    for (std::int64_t row = 4; row < 400; ++row) add_box({width}, row, 0, 1);
    run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
      kernels.fused(bench.program)->encode_all(encoder, launches);
    });
    Values expected = bench.values(x, {1, 0});
    for (std::size_t i = 0; i < expected.size(); ++i) expected[i] += Bench::get(x, i);
    CHECK(worst_difference(Bench::leading(out, expected.size()), expected) == 0);
  }
}

}  // namespace
}  // namespace ferrule::detail::testing
