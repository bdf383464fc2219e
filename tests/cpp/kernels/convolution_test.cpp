// The three passes of the CPU's convolutions, on small whole numbers, which are exact in any order.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include "kernels/cpu/conv/winograd.h"
#include "kernels/harness.h"
#include "kernels/launches/convolution.h"

namespace ferrule::detail::testing {
namespace {

/// The input's pixel under a tap of an output's pixel, or -1 in the padding.
std::int64_t pixel_under(const ConvolutionShape& shape, std::int64_t pixel, std::int64_t tap) {
  std::int64_t found = 0;
  std::int64_t step = 1;
  for (int i = 2; i >= 0; --i) {
    const ConvolutionAxis& axis = shape.axes[i];
    const std::int64_t at =
        pixel % axis.output * axis.stride + tap % axis.taps * axis.dilation - axis.padding;
    if (at < 0 || at >= axis.input) return -1;
    found += at * step;
    step *= axis.input;
    pixel /= axis.output;
    tap /= axis.taps;
  }
  return found + pixel * step;
}

/// The output, the input's gradient and the weights', from the input, weights and cotangent.
std::array<std::vector<double>, 3> by_definition(const ConvolutionShape& shape,
                                                 const std::vector<double>& x,
                                                 const std::vector<double>& w,
                                                 const std::vector<double>& y) {
  std::array results{std::vector<double>(y.size()), std::vector<double>(x.size()),
                     std::vector<double>(w.size())};
  const std::int64_t channels = shape.channels / shape.groups;
  for (std::int64_t pixel = 0; pixel < shape.pixels(); ++pixel) {
    for (std::int64_t tap = 0; tap < shape.count(&ConvolutionAxis::taps); ++tap) {
      const std::int64_t under = pixel_under(shape, pixel, tap);
      for (std::int64_t filter = 0; under >= 0 && filter < shape.filters; ++filter) {
        const std::int64_t group = filter / (shape.filters / shape.groups);
        const std::int64_t in_x = under * shape.channels + group * channels;
        const std::int64_t in_w = filter * shape.depth() + tap * channels;
        const std::int64_t in_y = pixel * shape.filters + filter;
        for (std::int64_t c = 0; c < channels; ++c) {
          results[0][in_y] += x[in_x + c] * w[in_w + c];
          results[1][in_x + c] += y[in_y] * w[in_w + c];
          results[2][in_w + c] += y[in_y] * x[in_x + c];
        }
      }
    }
  }
  for (std::vector<double>& values : results) {
    for (double& value : values) value = rounded(value, shape.dtype);
  }
  return results;
}

/// Huge values are not exact.
std::vector<double> capped(std::vector<double> values) {
  for (double& value : values)
    value = std::isfinite(value) ? std::clamp(value, -1e20, 1e20) : value;
  return values;
}

/// With an `outlier`, one element of the input and one of the cotangent have that value. Outside
/// their windows the results must stay exact, and inside them an infinity must keep its sign.
void check_passes(Random& random, const ConvolutionShape& whole, double outlier = 0) {
  using enum ConvolutionPass;
  const Tensor x(whole.dtype, whole.input_shape());
  const Tensor w(whole.dtype, whole.weights_shape());
  const Tensor y(whole.dtype, whole.output_shape());
  for (const Tensor* tensor : {&x, &w, &y}) tensor->fill(random, -3, 3);
  // Zero times a huge pixel would hide which windows hold it.
  if (outlier != 0) w.fill(random, 1, 3);
  const auto plant = [&](const Tensor& tensor) {
    if (outlier != 0) tensor.set(random.between(0, element_count(tensor.shape) - 1), outlier);
  };
  plant(x);
  auto expected = by_definition(whole, x.values(), w.values(), y.values());
  for (const ConvolutionPass pass : {Forward, WeightGradient, InputGradient}) {
    const ConvolutionShape shape = whole.for_pass(pass);
    if (pass == InputGradient && outlier != 0) {
      plant(y);
      expected = by_definition(whole, x.values(), w.values(), y.values());
    }
    if (!kernels_for(tested_device().id()).has_convolution(shape)) continue;
    INFO(std::string(name_of(shape.dtype)), " pass ", static_cast<int>(pass), " of ",
         to_string(x.shape), " and ", to_string(w.shape), " to ", to_string(y.shape));
    for_each_target([&] {
      const Tensor out(shape.dtype, shape.result_shape());
      out.fill(random, 1, 1);
      run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
        kernels.convolution(encoder, {shape, (pass == InputGradient ? y : x).location(),
                                      (pass == WeightGradient ? y : w).location(), out.location()});
      });
      REQUIRE(worst_difference(capped(out.values()), capped(expected[static_cast<int>(pass)])) ==
              0);
      REQUIRE(out.guards_are_whole());
    });
  }
}

constexpr std::array dtypes{Dtype::Float32, Dtype::BFloat16, Dtype::Float16, Dtype::Float64};

// A GPU's kernels need aligned operands, and are tested from Python.
TEST_CASE("small CPU convolutions are right in each pass") {
  Random random(1);
  for (int round = 0; round < rounds(240, 0); ++round) {
    const std::int64_t groups = random.pick({1, 1, 1, 3});
    ConvolutionShape shape{dtypes[round % 4],
                           random.between(1, 3),
                           groups * random.pick({1, 1, 2, 3, 8, 19}),
                           groups * random.pick({1, 1, 5, 16, 33}),
                           groups,
                           {}};
    for (std::int64_t i = random.pick({0, 1, 1, 2}); i < 3; ++i) {
      shape.axes[i] = {random.between(1, 9),      random.between(1, 3),
                       random.between(1, 5),      random.pick({1, 1, 2, 3, 4}),
                       random.pick({1, 1, 2, 6}), random.between(0, 3)};
    }
    check_passes(random, shape);
  }
}

TEST_CASE("CPU convolutions by Winograd's tiles are right") {
  Random random(3);
  for (int round = 0; round < rounds(24, 0); ++round) {
    const std::int64_t groups = random.pick({1, 1, 2});
    ConvolutionShape shape{Dtype::Float32,
                           random.between(1, 2),
                           groups * random.pick({16, 19, 64, 83}),
                           groups * random.pick({16, 21, 40, 70}),
                           groups,
                           {}};
    for (int i = 1; i < 3; ++i) {
      shape.axes[i] = {random.between(7, 10), 3, random.between(7, 11), 1, 1, random.between(0, 3)};
    }
    for (const ConvolutionPass pass : {ConvolutionPass::Forward, ConvolutionPass::InputGradient})
      REQUIRE(cpu::suits_winograd(cpu::Im2colPlan(shape.for_pass(pass))));
    check_passes(random, shape);
  }
}

TEST_CASE("a NaN, an infinity or a huge pixel stays in its windows on the CPU" *
          doctest::skip(on_gpu())) {
  Random random(4);
  const ConvolutionAxis none;
  const ConvolutionAxis same{9, 3, 9, 1, 1, 1};
  // Winograd's tiles, odd channels that bfloat16 pairs up, strides that skip pixels, and depthwise.
  std::vector<ConvolutionShape> shapes{
      {Dtype::Float32, 1, 17, 19, 1, {{none, same, same}}},
      {Dtype::Float32, 2, 3, 5, 1, {{none, same, {8, 2, 7}}}},
      {Dtype::Float32, 1, 6, 6, 2, {{none, {9, 2, 3, 3}, {11, 2, 5, 2, 3, 1}}}},
      {Dtype::Float32, 2, 19, 19, 19, {{none, same, {7, 3, 4, 2, 1, 1}}}}};
  REQUIRE(cpu::suits_winograd(cpu::Im2colPlan(shapes[0])));
  for (ConvolutionShape& shape : shapes) {
    for (int round = 0; round < 8; ++round) {
      shape.dtype = dtypes[round % 4];
      for (const double outlier : {std::nan(""), HUGE_VAL, -1e30})
        check_passes(random, shape, outlier);
    }
  }
}

TEST_CASE("CPU convolutions that are cut into boxes are right") {
  Random random(2);
  const ConvolutionAxis none;
  // Many pixels, channels, filters and taps; then an input tile that would be too large.
  std::vector<ConvolutionShape> shapes{
      {Dtype::Float32, 2, 3, 32, 1, {{none, {75, 3, 38, 2, 1, 1}, {41, 2, 40}}}},
      {Dtype::Float32, 1, 211, 9, 1, {{none, {3, 3, 3, 1, 1, 1}, {4, 3, 4, 1, 1, 1}}}},
      {Dtype::Float32, 2, 34, 290, 2, {{none, {3, 3, 2, 2, 1, 1}, {5, 3, 5, 1, 1, 1}}}},
      {Dtype::Float32, 1, 2, 3, 1, {{none, none, {1400, 1200, 211, 1, 1, 5}}}},
      {Dtype::Float32, 1, 160, 2, 1, {{none, none, {2400, 2, 1200, 2}}}}};
  for (ConvolutionShape& shape : shapes) {
    for (int round = 0; round < rounds(4, 0); ++round) {
      shape.dtype = dtypes[round];
      check_passes(random, shape);
    }
  }
}

}  // namespace
}  // namespace ferrule::detail::testing
