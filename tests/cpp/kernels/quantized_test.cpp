// The CPU's quantized matmuls on each SIMD target, in every mode and width, at every remainder of
// their sizes. Activations and weights have so few bits that every sum is exact.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/harness.h"
#include "kernels/launches/quantized_matmul.h"

namespace ferrule::detail::testing {
namespace {

/// Of a float with a sign bit and no infinities.
double small_float(int code, int exponent_bits, int fraction_bits) {
  const int fraction = code % (1 << fraction_bits);
  const int exponent = (code >> fraction_bits) % (1 << exponent_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size = std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                                 std::max(exponent, 1) - bias - fraction_bits);
  return (code >> (exponent_bits + fraction_bits)) != 0 ? -size : size;
}

struct Weights {
  Weights(Random& random, const QuantizedMatmulShape& shape)
      : format(shape.format),
        codes(Dtype::UInt8, {shape.n * shape.row_bytes()}),
        scales(format.has_biases() ? shape.dtype : Dtype::UInt8, {shape.n * shape.groups()}),
        biases(shape.dtype, scales.shape) {
    std::fill_n(codes.address(0), codes.shape[0], std::byte{0});
    for (std::int64_t group = 0; group < scales.shape[0]; ++group) {
      const int power = static_cast<int>(random.between(0, 1));
      const double bias = format.has_biases() ? -std::ldexp(random.between(0, 3), power) : 0;
      biases.set(group, bias);
      scales.set(group, format.has_biases()              ? 1 << power
                        : format.coding == Coding::Nvfp4 ? 0x38 + 8 * power
                                                         : 127 + power);
      for (int i = 0; i < format.group_size; ++i)
        values.push_back(std::ldexp(append_code(random), power) + bias);
    }
  }

  /// Gives what it stands for.
  double append_code(Random& random) const {
    auto code = static_cast<int>(random.bits() % (1U << format.bits));
    if (format.coding == Coding::Mxfp8) code = (code & 0x8f) | 0x30;  // From 1/2 to 2.
    for (int bit = 0; bit < format.bits; ++bit) {
      const std::int64_t place = std::ssize(values) * format.bits + bit;
      *codes.address(place / 8) |= static_cast<std::byte>((code >> bit & 1) << place % 8);
    }
    if (format.has_biases()) return code;
    return format.bits == 8 ? small_float(code, 4, 3) : small_float(code, 2, 1);
  }

  QuantizedFormat format;
  Tensor codes;
  Tensor scales;
  Tensor biases;
  std::vector<double> values;
};

void check_quantized_matmul(Random& random, const QuantizedMatmulShape& shape) {
  INFO(std::string(name_of(shape.dtype)), " mode ", static_cast<int>(shape.format.coding), ", ",
       shape.format.bits, " bits in groups of ", shape.format.group_size, ", m ", shape.m, " n ",
       shape.n, " k ", shape.k);
  Weights weights(random, shape);
  const Tensor x(shape.dtype, {shape.m, shape.k});
  x.fill(random, -2, 2);
  // Loads that run on into the next row must not bring its NaN along.
  if (shape.m > 1 && random.one_in(3)) x.set((shape.m - 1) * shape.k, std::nan(""));
  if (shape.n > 1 && shape.format.has_biases()) {
    weights.scales.set(shape.groups(), std::nan(""));
    weights.biases.set(shape.groups(), std::nan(""));
    weights.values[shape.k] = std::nan("");
  }
  const std::vector<double> rows = x.values();
  std::vector<double> expected(shape.m * shape.n);
  for (std::int64_t i = 0; i < shape.m * shape.n; ++i) {
    const double* row = &rows[i / shape.n * shape.k];
    const double* column = &weights.values[i % shape.n * shape.k];
    expected[i] = rounded(std::inner_product(row, row + shape.k, column, 0.0), shape.dtype);
  }
  for_each_target([&] {
    const Tensor out(shape.dtype, {shape.m, shape.n});
    const Location biases = shape.format.has_biases() ? weights.biases.location() : Location{};
    run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
      kernels.quantized_matmul(encoder, {.shape = shape,
                                         .x = x.location(),
                                         .weights = weights.codes.location(),
                                         .scales = weights.scales.location(),
                                         .biases = biases,
                                         .left_indices = {},
                                         .right_indices = {},
                                         .out = out.location()});
    });
    REQUIRE(worst_difference(out.values(), expected) == 0);
    REQUIRE(out.guards_are_whole());
  });
}

TEST_CASE("CPU quantized matmuls are right at every remainder" * doctest::skip(on_gpu())) {
  std::vector<QuantizedFormat> formats{
      {Coding::Mxfp4, 4, 32}, {Coding::Mxfp8, 8, 32}, {Coding::Nvfp4, 4, 16}};
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    for (const int group_size : {32, 64, 128})
      formats.push_back({Coding::Affine, bits, group_size});
  }
  Random random(1);
  for (const QuantizedFormat format : formats) {
    // A vector holds up to 16 scales, or 128 codes. Floats take up to 8 rows in fours and ones, and
    // integers 1 or 2 as a GEMV, or more in strips. The row with a NaN stays floats.
    for (std::int64_t groups = 1; groups <= 17; ++groups) {
      for (const std::int64_t m : {random.between(1, 2), random.between(3, 14)}) {
        check_quantized_matmul(
            random, {.dtype = random.pick({Dtype::Float32, Dtype::BFloat16, Dtype::Float16}),
                     .format = format,
                     .m = m,
                     .n = random.one_in(12) ? random.between(60, 70) : random.between(1, 18),
                     .k = groups * format.group_size});
      }
    }
  }
}

}  // namespace
}  // namespace ferrule::detail::testing
