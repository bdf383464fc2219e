// Gather and scatter.
#include <doctest/doctest.h>

#include <algorithm>

#include "kernels/harness.h"
#include "kernels/launches/indexed.h"

namespace ferrule::detail::testing {
namespace {

/// The table has the indexed axes, and then the domain's last axis if it is taken in slices.
void check_indexing(Random& random, const Shape& shape, int index_count) {
  const Dtype dtype = random.pick({Dtype::Int8, Dtype::BFloat16, Dtype::Float32, Dtype::Int64});
  const bool slices = random.one_in(2);
  Shape table_shape(index_count, index_count > 3 ? 1 : 7);
  table_shape.push_back(slices ? shape.back() : 1);
  const Tensor table(dtype, table_shape, random_strides(random, table_shape, false));
  const Tensor items(dtype, shape, random_strides(random, shape, false));
  Strides table_strides(shape.size());
  if (slices) table_strides.back() = table.strides.back();

  std::vector<std::int64_t> places = offsets_over(shape, table_strides);
  std::vector<bool> inside(places.size(), true);
  std::vector<Tensor> lists;
  std::vector<IndexOperand> indices;
  lists.reserve(index_count);
  for (int axis = 0; axis < index_count; ++axis) {
    Strides strides = random_strides(random, shape, true);
    if (slices && !random.one_in(4)) strides.back() = 0;
    const Tensor& list = lists.emplace_back(
        random.pick({Dtype::Int32, Dtype::UInt32, Dtype::Int64}), shape, strides);
    list.fill(random, -8, 8);
    const std::int64_t size = table_shape[axis];
    indices.push_back({list.operand(), list.dtype, size, table.strides[axis]});
    const std::vector<double> values = list.values();
    for (std::size_t i = 0; i < places.size(); ++i) {
      const auto index = static_cast<std::int64_t>(values[i]) + (values[i] < 0 ? size : 0);
      inside[i] = inside[i] && index >= 0 && index < size;
      places[i] += std::clamp<std::int64_t>(index, 0, size - 1) * table.strides[axis];
    }
  }
  const IndexedLaunch launch{
      size_of(dtype), shape, {table.location(), table_strides}, items.operand(), indices};

  for_each_target([&] {
    table.fill(random, 0, 100);
    std::vector<double> expected(places.size());
    for (std::size_t i = 0; i < places.size(); ++i) expected[i] = table.get(places[i]);
    run_kernels(
        [&](const KernelSet& kernels, Encoder& encoder) { kernels.gather(encoder, launch); });
    REQUIRE(worst_difference(items.values(), expected) == 0);

    const Tensor faults(Dtype::Int64, {index_count});
    faults.fill(random, 0, 0);
    IndexedLaunch checked = launch;
    checked.faults = faults.location();
    checked.fill = ~std::uint64_t{0};
    run_kernels(
        [&](const KernelSet& kernels, Encoder& encoder) { kernels.gather(encoder, checked); });
    const std::vector<double> filled = items.values();
    for (std::size_t i = 0; i < places.size(); ++i)
      REQUIRE((inside[i] ? filled[i] == expected[i] : !(filled[i] >= 0)));
    const std::vector<double> found = faults.values();
    CHECK((std::ranges::count(found, 0) == index_count) ==
          (std::ranges::count(inside, false) == 0));

    // Points that collide hold the same value, so it does not matter which of them wins.
    const Tensor scattered(dtype, table_shape, table.strides);
    scattered.fill(random, -1, -1);
    for (std::size_t i = 0; i < places.size(); ++i) {
      if (inside[i]) scattered.set(places[i], expected[i]);
    }
    table.fill(random, -1, -1);
    run_kernels(
        [&](const KernelSet& kernels, Encoder& encoder) { kernels.scatter(encoder, launch); });
    REQUIRE(worst_difference(table.values(), scattered.values()) == 0);
    REQUIRE((table.guards_are_whole() && items.guards_are_whole()));
  });
}

TEST_CASE("gathers clamp or fill, scatters skip, and faults are reported") {
  Random random(1);
  for (int round = 0; round < 120; ++round) {
    CAPTURE(round);
    check_indexing(random,
                   random.pick({Shape{1}, Shape{300}, Shape{9, 33}, Shape{4, 5, 2}, Shape{2, 530}}),
                   1 + round % 3);
  }
  for (int round = 0; round < 3; ++round) check_indexing(random, {2, 17000}, 1);
  Shape many_axes(on_gpu() ? 8 : max_rank, 1);  // A GPU's arguments have only 4 KiB.
  many_axes[5] = many_axes.back() = 3;
  check_indexing(random, many_axes, max_index_operands);
}

}  // namespace
}  // namespace ferrule::detail::testing
