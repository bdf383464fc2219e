// The arg-reductions and the online sums of fused programs. See Note [Online reductions].
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "ferrule/scalar.h"
#include "kernels/harness.h"

namespace ferrule::detail::testing {
namespace {

using Values = std::vector<double>;

constexpr double inf = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

struct RowsCase {
  Shape shape;
  Strides strides;
  int reduced_rank = 1;

  [[nodiscard]] std::int64_t length() const {
    return element_count(Shape(shape.end() - reduced_rank, shape.end()));
  }
  [[nodiscard]] Tensor result(Dtype dtype) const {
    Strides dense = contiguous_strides(Shape(shape.begin(), shape.end() - reduced_rank));
    dense.resize(shape.size(), 0);
    return {dtype, shape, dense};
  }
};

/// Short, long and split between tasks, along memory and across it.
const RowsCase layouts[] = {{{70, 3}, {3, 1}},      {{37, 64}, {64, 1}},  {{3, 5000}, {5000, 1}},
                            {{1, 150'001}, {0, 1}}, {{300, 9}, {1, 300}}, {{3, 40'001}, {1, 3}},
                            {{270, 600}, {1, 270}}, {{2, 3001}, {1, -2}}};

TEST_CASE("an arg-reduction gives the first extreme, and the first NaN before that") {
  Random random(1);
  for (const RowsCase& layout : layouts) {
    const std::int64_t length = layout.length();
    for (int round = 0; round < (element_count(layout.shape) > 20'000 ? 1 : 4); ++round) {
      const Dtype dtype =
          round == 0
              ? Dtype::Float32
              : tested(random.pick({Dtype::BFloat16, Dtype::Float64, Dtype::Int8, Dtype::Bool,
                                    Dtype::Int32, Dtype::UInt32, Dtype::Int64}));
      INFO(to_string(layout.shape), " of ", std::string(name_of(dtype)));
      const ArgReduceOp op = random.pick({ArgReduceOp::ArgMax, ArgReduceOp::ArgMin});
      const Tensor x(dtype, layout.shape, layout.strides);
      x.fill(random, 1, 9);
      const std::vector<std::int64_t> offsets = x.offsets();
      for (std::int64_t i = 0; i < 4 * layout.shape[0]; ++i) {
        const bool is_nan = is_floating(dtype) && random.one_in(8);
        x.set(offsets[random.bits() % offsets.size()], is_nan                      ? nan
                                                       : op == ArgReduceOp::ArgMax ? 10
                                                                                   : 0);
      }
      const Values values = x.values();
      ProgramBuilder builder;
      builder.store(builder.arg_reduce(op, builder.load(dtype)));
      const auto is_beaten = [&](double best, double other) {
        return !std::isnan(best) &&
               (std::isnan(other) || (op == ArgReduceOp::ArgMax ? other > best : other < best));
      };
      Values expected;
      for (auto row = values.begin(); row != values.end(); row += length)
        expected.push_back(
            static_cast<double>(std::max_element(row, row + length, is_beaten) - row));
      for_each_target([&] {
        Tensor out = layout.result(Dtype::UInt32);
        run_program(builder.program, {&x, &out}, 1);
        out.shape.back() = 1;
        REQUIRE(worst_difference(out.values(), expected) == 0);
      });
    }
  }
}

/// Checks the sum about each row's own maximum or mean, against the sum as written in double.
void check_online(Opcode sum, const RowsCase& layout, const Tensor& x) {
  const bool squares = sum == Opcode::SumOfSquares;
  const std::int64_t length = layout.length();
  ProgramBuilder builder;
  const int loaded = builder.load(x.dtype);
  int centre = builder.reduce(squares ? ReduceOp::Sum : ReduceOp::Max, loaded);
  std::vector<std::uint64_t> scalars;
  if (squares) {
    centre = builder.map(MapOp::Divide, x.dtype, {centre, builder.scalar(x.dtype)}, Level::Row);
    scalars.push_back(Scalar(static_cast<double>(length)).cast(x.dtype).bits());
  }
  builder.store(centre);
  builder.store(builder.online(sum, loaded, centre));
  const Tensor centres = layout.result(x.dtype);
  const Tensor sums = layout.result(x.dtype);
  run_program(builder.program, {&x, &centres, &sums}, layout.reduced_rank, scalars);

  const Values values = x.values();
  for (std::int64_t row = 0; row * length < std::ssize(values); ++row) {
    const double given = centres.get(row);
    double expected = 0;
    for (std::int64_t i = row * length; i < (row + 1) * length; ++i)
      expected += squares ? (values[i] - given) * (values[i] - given) : std::exp(values[i] - given);
    INFO("row ", row, " has ", sums.get(row), " for ", expected);
    REQUIRE(worst_difference({sums.get(row)}, {expected}) <=
            (std::isfinite(expected) ? 2e-5 * expected : 0));
  }
}

TEST_CASE("online sums are as close as the sums as written") {
  std::vector<RowsCase> cases(std::begin(layouts), std::end(layouts));
  cases.push_back({{2, 8, 1500, 4}, {48'000, 4, 32, 1}, 2});
  Random random(2);
  for (const RowsCase& layout : cases) {
    INFO(to_string(layout.shape));
    const Tensor x(random.one_in(4) ? tested(Dtype::Float64) : Dtype::Float32, layout.shape,
                   layout.strides);
    // Far from 0, and drifting.
    const std::vector<std::int64_t> offsets = x.offsets();
    for (std::int64_t i = 0, length = layout.length(); i < std::ssize(offsets); ++i)
      x.set(offsets[i], 1000 + 8.0 * (i % length) / length + 0.01 * random.between(-300, 300));
    check_online(Opcode::SumOfExponentials, layout, x);
    check_online(Opcode::SumOfSquares, layout, x);
  }
}

TEST_CASE("online sums keep infinities and NaN") {
  for (const RowsCase& layout : {RowsCase{{6, 40}, {40, 1}}, RowsCase{{6, 30'000}, {1, 6}}}) {
    INFO(to_string(layout.shape));
    const std::int64_t length = layout.length();
    const Tensor x(Dtype::Float32, layout.shape, layout.strides);
    Random random(3);
    x.fill(random, -1003, -1000);
    const auto set = [&](std::int64_t row, std::int64_t begin, std::int64_t end, double value) {
      for (; begin < end; ++begin)
        x.set(row * layout.strides[0] + begin * layout.strides[1], value);
    };
    set(0, 0, length, -inf);
    set(1, 0, length - 2, -inf);
    set(2, 1, length, -inf);
    set(3, length / 2, length / 2 + 1, inf);
    set(4, length - 1, length, nan);
    check_online(Opcode::SumOfExponentials, layout, x);
    check_online(Opcode::SumOfSquares, layout, x);
  }
}

}  // namespace
}  // namespace ferrule::detail::testing
