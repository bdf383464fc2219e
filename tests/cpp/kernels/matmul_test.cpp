// Matmuls of small whole numbers, which are exact in any order.
#include <doctest/doctest.h>

#include <cmath>

#include "kernels/harness.h"
#include "kernels/launches/matmul.h"

namespace ferrule::detail::testing {
namespace {

/// A batch of matrices, by rows or by columns, with or without gaps, and at times all the same.
Tensor random_matrices(Random& random, Dtype dtype, const Shape& batch, std::int64_t rows,
                       std::int64_t columns, bool by_rows) {
  const std::int64_t line = (by_rows ? columns : rows) + random.pick({0, 0, 3});
  Shape shape = batch;
  Strides strides = contiguous_strides(batch);
  for (std::int64_t& stride : strides)
    stride *= random.one_in(3) ? 0 : line * (by_rows ? rows : columns);
  shape.push_back(rows);
  shape.push_back(columns);
  strides.push_back(by_rows ? line : 1);
  strides.push_back(by_rows ? 1 : line);
  Tensor tensor(dtype, shape, strides);
  tensor.fill(random, -3, 3);
  tensor.poison_gaps();
  // It must reach its own row or column of the result, and no other.
  if (!on_gpu() && random.one_in(4)) {
    const std::vector<std::int64_t> offsets = tensor.offsets();
    tensor.set(offsets[random.bits() % offsets.size()], random.pick({HUGE_VAL, std::nan("")}));
  }
  return tensor;
}

MatrixOperand matrix_of(const Tensor& tensor) {
  const std::int64_t* row_stride = tensor.strides.end() - 2;
  return {tensor.location(), row_stride[0], row_stride[1],
          Strides(tensor.strides.begin(), row_stride)};
}

void check_matmul(Random& random, Dtype dtype, const Shape& batch, std::int64_t m, std::int64_t n,
                  std::int64_t k, int layouts) {
  INFO(std::string(name_of(dtype)), " ", to_string(batch), " m ", m, " n ", n, " k ", k,
       " layouts ", layouts);
  const Tensor a = random_matrices(random, dtype, batch, m, k, (layouts & 1) != 0);
  const Tensor b = random_matrices(random, dtype, batch, k, n, (layouts & 2) != 0);
  const std::vector<double> left = a.values();
  const std::vector<double> right = b.values();
  std::vector<double> expected(element_count(batch) * m * n);
  for (std::int64_t row = 0; row < element_count(batch) * m; ++row) {
    const double* factors = &left[row * k];
    const double* matrix = &right[row / m * k * n];
    for (std::int64_t column = 0; column < n; ++column) {
      double sum = 0;
      for (std::int64_t i = 0; i < k; ++i) sum += factors[i] * matrix[i * n + column];
      expected[row * n + column] = rounded(sum, dtype);
    }
  }
  // Only a GEMV depends on the tuning.
  (std::min(m, n) <= 8 ? for_each_tuning : for_each_target)([&] {
    const Tensor out(dtype, {element_count(batch) * m * n});
    run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
      kernels.matmul(encoder, {dtype, batch, m, n, k, matrix_of(a), matrix_of(b), out.location()});
    });
    REQUIRE(worst_difference(out.values(), expected) == 0);
    REQUIRE(out.guards_are_whole());
  });
}

constexpr std::array dtypes{Dtype::Float32, Dtype::BFloat16, Dtype::Float16, Dtype::Float64};

TEST_CASE("small matmuls are right in every layout") {
  Random random(1);
  const auto size = [&] { return random.pick({1, 2, 3, 4, 5, 7, 8, 13, 16, 31, 32, 49, 64, 67}); };
  for (int round = 0; round < rounds(640, 160); ++round) {
    const Shape batch = random.pick({Shape{}, Shape{}, Shape{}, Shape{3}, Shape{2, 2}});
    const std::array sizes{size(), size(), size()};
    check_matmul(random, tested(dtypes[round % 4]), batch, sizes[0], sizes[1], sizes[2],
                 round / 4 % 4);
  }
}

TEST_CASE("matmuls that are cut into blocks are right") {
  Random random(2);
  // GEMV both ways, a few rows, a long dot product, and then several blocks of each axis.
  const std::vector<std::array<std::int64_t, 3>> sizes{
      {1, 259, 301}, {261, 1, 299}, {3, 1400, 45}, {2, 70, 1100}, {1, 2, 17001},
      {9, 70, 753},  {14, 64, 730}, {10, 275, 40}, {1070, 9, 33}, {131, 140, 37}};
  for (const auto& [m, n, k] : sizes) {
    for (int round = 0; round < 16; ++round)
      check_matmul(random, tested(dtypes[round % 4]), {}, m, n, k, round / 4);
  }
  check_matmul(random, Dtype::Float32, {2, 2}, 70, 131, 21, 2);
  check_matmul(random, Dtype::Float32, {2}, 1, 300, 400, 3);
  check_matmul(random, Dtype::Float32, {}, 197, 509, 512, 2);
  check_matmul(random, tested(Dtype::Float64), {}, 193, 251, 270, 0);
  check_matmul(random, Dtype::BFloat16, {}, 110, 140, 710, 1);
}

TEST_CASE("matmuls with a long depth, and large batches of tiny ones, are right") {
  Random random(3);
  for (int round = 0; round < rounds(16, 4); ++round) {
    const Dtype dtype = tested(dtypes[round % 4]);
    const int layouts = (round + round / 4) % 4;
    check_matmul(random, dtype, {}, 9, random.pick({5, 50, 70}), 2100, layouts);
    check_matmul(random, dtype, {2, 350}, random.pick({1, 3, 5}), random.pick({1, 3, 18}), 3,
                 layouts);
  }
}

}  // namespace
}  // namespace ferrule::detail::testing
