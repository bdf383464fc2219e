// Scans and sorts stay inside their operands. Their values are tested at length from Python.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/harness.h"
#include "kernels/launches/reduce.h"
#include "kernels/launches/sort.h"

namespace ferrule::detail::testing {
namespace {

std::vector<double> running_sums(const ScanShape& shape, std::vector<double> values) {
  for (std::int64_t line = 0; line < shape.outer * shape.inner; ++line) {
    double total = 0;
    for (std::int64_t i = 0; i < shape.length; ++i) {
      const std::int64_t position = shape.reverse ? shape.length - 1 - i : i;
      double& value =
          values[(line / shape.inner * shape.length + position) * shape.inner + line % shape.inner];
      total += value;
      value = shape.inclusive ? total : total - value;
    }
  }
  return values;
}

TEST_CASE("a scan of a misaligned array gives its running sums, and touches nothing else") {
  Random random(1);
  for (int round = 0; round < 40; ++round) {
    const ScanShape shape{ScanOp::Sum,           Dtype::Float32,      random.one_in(2),
                          random.one_in(2),      random.pick({1, 3}), random.pick({1, 9, 70, 9001}),
                          random.pick({1, 1, 5})};
    INFO("round ", round);
    const Tensor x(shape.dtype, {shape.outer, shape.length, shape.inner});
    const Tensor out(shape.dtype, x.shape);
    x.fill(random, -4, 4);
    const std::vector<double> expected = running_sums(shape, x.values());
    for_each_target([&] {
      run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
        kernels.scan(encoder, {shape, x.location(), out.location()});
      });
      REQUIRE(worst_difference(out.values(), expected) == 0);
      REQUIRE(out.guards_are_whole());
    });
  }
}

TEST_CASE("a scan takes its input from a program, or else runs in place after it") {
  Random random(4);
  for (const Shape& sizes :
       {Shape{70, 9, 1}, Shape{33, 700, 1}, Shape{2, 40001, 1}, Shape{20, 50, 5}, Shape{3, 40, 600},
        Shape{1, 9001, 1}, Shape{1, 2'100'000, 1}}) {
    for (int round = element_count(sizes) > 100'000 ? 2 : 0; round < 3; ++round) {
      INFO(to_string(sizes), ", round ", round);
      const ScanShape shape{ScanOp::Sum, Dtype::Float32, round == 1, round != 0,
                            sizes[0],    sizes[1],       sizes[2]};
      const Tensor x(shape.dtype, sizes,
                     round == 2 ? contiguous_strides(sizes) : random_strides(random, sizes, true));
      const Tensor out(shape.dtype, sizes);
      x.fill(random, -4, 4);
      ProgramBuilder builder;
      builder.store(builder.map(MapOp::Abs, shape.dtype, {builder.load(shape.dtype)}));
      const FusedOperand operands[] = {{x.location(), x.strides}, {out.location(), out.strides}};
      const FusedLaunch launch{sizes, 0, operands, {}};
      run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
        const auto kernel = kernels.fused(builder.program);
        const ScanLaunch scan{shape, out.location(), out.location()};
        if (kernels.scan_with_prologue(encoder, scan, {*kernel, launch, 1})) return;
        kernel->encode(encoder, launch);
        kernels.scan(encoder, scan);
      });
      std::vector<double> sizes_of_x = x.values();
      for (double& value : sizes_of_x) value = std::abs(value);
      REQUIRE(worst_difference(out.values(), running_sums(shape, sizes_of_x)) == 0);
      REQUIRE(out.guards_are_whole());
    }
  }
}

TEST_CASE("a sort gives the stable order of each row, and touches nothing else") {
  Random random(2);
  for (const Dtype dtype : {Dtype::BFloat16, Dtype::Int64}) {
    for (const std::int64_t length : {1, 3, 47, 1025, 4099}) {
      CAPTURE(length);
      const Tensor x(dtype, {3, length});
      const Tensor out(Dtype::UInt32, x.shape);
      x.fill(random, -99, 99);
      const std::vector<double> values = x.values();
      std::vector<double> expected(values.size());
      for (std::int64_t start = 0; start < 3 * length; start += length) {
        double* row = &expected[start];
        std::iota(row, row + length, 0);
        std::stable_sort(row, row + length, [&](std::int64_t a, std::int64_t b) {
          return values[start + a] < values[start + b];
        });
      }
      run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
        kernels.arg_sort(encoder, {dtype, 3, length, x.location(), out.location()});
      });
      REQUIRE(worst_difference(out.values(), expected) == 0);
      REQUIRE(out.guards_are_whole());
    }
  }
}

// It has such a kernel only for long rows, which Python tests.
TEST_CASE("a sort of values gives each row in order, and touches nothing else" *
          doctest::skip(on_gpu())) {
  Random random(3);
  for (int round = 0; round < 120; ++round) {
    const Dtype dtype = random.pick({Dtype::Float32, Dtype::Int32, Dtype::UInt32});
    const std::int64_t rows = random.pick({1, 5});
    const std::int64_t length = random.between(1, random.pick({9, 70, 300, 3000, 70'000}));
    const std::int64_t range = random.pick({0, 1, 20, 1 << 20});
    INFO("round ", round);
    const Tensor x(dtype, {rows, length});
    const Tensor out(dtype, x.shape);
    x.fill(random, dtype == Dtype::UInt32 ? 0 : -range, range);
    std::vector<double> expected = x.values();
    for (auto row = expected.begin(); row != expected.end(); row += length)
      std::sort(row, row + length);
    for_each_target([&] {
      run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
        REQUIRE(kernels.has_sort(dtype, length));
        kernels.sort(encoder, {dtype, rows, length, x.location(), out.location()});
      });
      REQUIRE(worst_difference(out.values(), expected) == 0);
      REQUIRE(out.guards_are_whole());
    });
  }
}

}  // namespace
}  // namespace ferrule::detail::testing
