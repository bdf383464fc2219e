// Attention and rotary embedding against their formulas in double precision.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/harness.h"
#include "kernels/launches/attention.h"
#include "kernels/launches/rope.h"

namespace ferrule::detail::testing {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

/// For results of up to 2.
double tolerance_of(Dtype dtype) {
  return dtype == Dtype::Float32 ? 2e-5 : dtype == Dtype::Float16 ? 1e-3 : 8e-3;
}

/// Heads and positions may be swapped in memory, as a projection leaves them, and rows have gaps.
Tensor random_heads(Random& random, Dtype dtype, const Shape& shape) {
  const std::int64_t row = shape[3] + random.pick({0, 5});
  const std::int64_t item = shape[1] * shape[2] * row;
  Tensor tensor(
      dtype, shape,
      random.pick({Strides{item, shape[2] * row, row, 1}, Strides{item, row, shape[1] * row, 1}}));
  tensor.fill(random, -64, 64, 1.0 / 64);
  tensor.poison_gaps();
  return tensor;
}

enum class MaskKind : std::uint8_t { None, Causal, Boolean, Additive };

Tensor random_mask(Random& random, const AttentionShape& shape, MaskKind kind) {
  const Shape sizes{shape.batch, shape.query_heads, shape.queries, shape.keys};
  const bool additive = kind == MaskKind::Additive;
  Tensor mask(additive ? shape.dtype : Dtype::Bool, sizes, random_strides(random, sizes, true));
  mask.fill(random, -1, 2);
  // The first query loses all its keys, or all but those of a later block.
  for (std::int64_t key = 0; key < std::min<std::int64_t>(shape.keys, 150); ++key) {
    mask.set(key * mask.strides[3], additive ? -infinity : 0);
  }
  return mask;
}

std::vector<double> attention_reference(const AttentionShape& shape, MaskKind kind, const Tensor& q,
                                        const Tensor& k, const Tensor& v, const Tensor& mask) {
  const auto queries = q.values();
  const auto keys = k.values();
  const auto values = v.values();
  const auto masks = mask.values();
  const std::int64_t rows = shape.batch * shape.query_heads * shape.queries;
  std::vector<double> out(rows * shape.value_size);
  for (std::int64_t row = 0; row < rows; ++row) {
    const std::int64_t group = row / shape.queries / (shape.query_heads / shape.key_heads);
    const double* query = &queries[row * shape.key_size];
    const std::int64_t head = row / shape.queries % shape.query_heads;
    const std::int64_t position =
        row / shape.queries / shape.query_heads * shape.queries + row % shape.queries;
    double* sums = &out[(position * shape.query_heads + head) * shape.value_size];
    double total = 0;
    for (std::int64_t key = 0; key < shape.keys; ++key) {
      const double entry = masks[row * shape.keys + key];
      if (kind == MaskKind::Boolean && entry == 0) continue;
      if (kind == MaskKind::Causal && key > row % shape.queries + shape.keys - shape.queries) break;
      const double* key_row = &keys[(group * shape.keys + key) * shape.key_size];
      const double* value_row = &values[(group * shape.keys + key) * shape.value_size];
      double score = 0;
      for (std::int64_t i = 0; i < shape.key_size; ++i) score += query[i] * key_row[i];
      const double weight =
          std::exp(shape.score.scale * score + (kind == MaskKind::Additive ? entry : 0));
      total += weight;
      for (std::int64_t i = 0; i < shape.value_size; ++i) sums[i] += weight * value_row[i];
    }
    for (std::int64_t i = 0; i < shape.value_size && total > 0; ++i) sums[i] /= total;
  }
  return out;
}

AttentionLayout::Steps steps_of(const Tensor& tensor) {
  const Strides strides = tensor.operand().strides;
  AttentionLayout::Steps steps{};
  std::copy(strides.begin(), strides.end(), steps.begin());
  return steps;
}

void check_attention(Random& random, AttentionShape shape, MaskKind kind) {
  shape.score = {.scale = 0.75F, .causal = kind == MaskKind::Causal};
  if (kind >= MaskKind::Boolean) {
    shape.score.steps.push_back(mask_step);
    shape.arrays[0] = {kind == MaskKind::Boolean ? Dtype::Bool : shape.dtype, shape.batch};
  }
  const Tensor q = random_heads(random, shape.dtype,
                                {shape.batch, shape.query_heads, shape.queries, shape.key_size});
  const Tensor k =
      random_heads(random, shape.dtype, {shape.batch, shape.key_heads, shape.keys, shape.key_size});
  const Tensor v = random_heads(random, shape.dtype,
                                {shape.batch, shape.key_heads, shape.keys, shape.value_size});
  const Tensor mask = random_mask(random, shape, kind);
  // Only the last query's result may become NaN.
  if (!on_gpu() && kind == MaskKind::None && shape.query_heads > 1)
    q.set(q.offsets().back(), std::nan(""));
  const std::vector<double> expected = attention_reference(shape, kind, q, k, v, mask);
  for_each_target([&] {
    const Tensor out(shape.dtype, {static_cast<std::int64_t>(expected.size())});
    run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
      const AttentionLayout layout{steps_of(q), steps_of(k), steps_of(v), {steps_of(mask)}};
      REQUIRE(kernels.has_attention(shape, layout));
      kernels.attention(encoder, {shape,
                                  layout,
                                  q.location(),
                                  k.location(),
                                  v.location(),
                                  out.location(),
                                  {mask.location()}});
    });
    REQUIRE(worst_difference(out.values(), expected) <= tolerance_of(shape.dtype));
    REQUIRE(out.guards_are_whole());
  });
}

TEST_CASE("attention agrees with its formula") {
  // Batch, query heads, key heads, queries, keys, key size, value size.
  const std::vector<std::array<std::int64_t, 7>> sizes{
      {1, 1, 1, 1, 1, 1, 1},    {2, 6, 2, 1, 37, 64, 64},  {1, 3, 1, 1, 530, 24, 40},
      {1, 2, 1, 4, 3, 7, 5},    {33, 1, 1, 1, 270, 3, 2},  {1, 7, 1, 1, 20, 256, 256},
      {1, 4, 2, 5, 9, 16, 19},  {2, 1, 1, 70, 70, 9, 13},  {1, 3, 1, 23, 190, 20, 8},
      {1, 1, 1, 80, 11, 5, 33}, {1, 1, 1, 9, 61, 256, 256}};
  Random random(1);
  for (const auto& size : sizes) {
    for (const Dtype dtype : {Dtype::Float32, Dtype::Float16, Dtype::BFloat16}) {
      for (const MaskKind mask :
           {MaskKind::None, MaskKind::Causal, MaskKind::Boolean, MaskKind::Additive}) {
        INFO(std::string(name_of(dtype)), " ", to_string(Shape(size.begin(), size.end())), " mask ",
             static_cast<int>(mask));
        check_attention(
            random, {dtype, size[0], size[1], size[2], size[3], size[4], size[5], size[6]}, mask);
      }
    }
  }
}

std::vector<double> rope_reference(const RopeLaunch& launch, const Tensor& x,
                                   const Tensor& frequencies) {
  std::vector<double> values = x.values();
  const std::int64_t pairs = launch.rotated / 2;
  for (std::int64_t row = 0; row < element_count(x.shape) / x.shape[3]; ++row) {
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      const double frequency = launch.frequencies
                                   ? frequencies.get(pair)
                                   : std::pow(launch.base, static_cast<double>(pair) / pairs);
      const double angle =
          static_cast<double>(launch.offset + row % x.shape[2]) * launch.scale / frequency;
      double& first = values[row * x.shape[3] + (launch.interleaved ? 2 * pair : pair)];
      double& second = (&first)[launch.interleaved ? 1 : pairs];
      const double turned = first * std::cos(angle) - second * std::sin(angle);
      second = first * std::sin(angle) + second * std::cos(angle);
      first = turned;
    }
  }
  return values;
}

TEST_CASE("rotary embedding agrees with its formula") {
  Random random(2);
  for (int round = 0; round < 90; ++round) {
    CAPTURE(round);
    RopeLaunch launch;
    launch.dtype = random.pick({Dtype::Float32, Dtype::Float16, Dtype::BFloat16});
    launch.rotated = random.pick({2, 6, 16, 38, 64});
    launch.shape = {random.between(1, 2), random.between(1, 3),
                    round == 0 ? 150 : random.between(1, 5),
                    launch.rotated + random.pick({0, 0, 7})};
    launch.interleaved = random.one_in(2);
    launch.base = 10000;
    launch.scale = round == 0 ? 0.25F : random.pick({1.0F, 0.25F});
    launch.offset = random.between(0, 30);
    const Tensor x = random_heads(random, launch.dtype, launch.shape);
    launch.input = x.operand();
    const Tensor frequencies(Dtype::Float32, {launch.rotated / 2});
    frequencies.fill(random, 1, 50);
    if (random.one_in(3)) launch.frequencies = frequencies.location();
    const std::vector<double> expected = rope_reference(launch, x, frequencies);
    for_each_target([&] {
      const Tensor out(launch.dtype, launch.shape);
      launch.out = out.location();
      run_kernels(
          [&](const KernelSet& kernels, Encoder& encoder) { kernels.rope(encoder, launch); });
      REQUIRE(worst_difference(out.values(), expected) <= tolerance_of(launch.dtype));
      REQUIRE(out.guards_are_whole());
    });
  }
}

}  // namespace
}  // namespace ferrule::detail::testing
