// The Gathers and Scatters of fused programs, against one element at a time.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <set>

#include "ferrule/scalar.h"
#include "kernels/harness.h"

namespace ferrule::detail::testing {
namespace {

using Values = std::vector<double>;

struct TableCase {
  Shape domain;
  std::vector<std::int64_t> indexed_sizes;
  /// A bit for each axis of the domain that the table has too. No index changes along those.
  unsigned walked = 0;
};

/// A table, its indices, and the start of a program that has them.
class Trial {
 public:
  Trial(Random& random, const TableCase& sizes, Dtype dtype, bool is_plain)
      : items(dtype, sizes.domain,
              is_plain ? contiguous_strides(sizes.domain)
                       : random_strides(random, sizes.domain, true)),
        table(make_table(random, sizes, dtype, is_plain)),
        places(offsets_over(sizes.domain, table.strides)),
        is_inside(places.size(), true),
        random_(random),
        faults_(Dtype::Int64, {max_program_indices}) {
    items.fill(random, -2, 2);
    loaded = builder.load(dtype);
    operands.push_back(&items);
    faults_.fill(random, 0, 0);
    table.faults = faults_.location();
    const bool strays = random.one_in(2);
    for (const IndexedAxis& axis : table.indexed_axes) add_index(sizes, axis, strays, is_plain);
  }

  /// All of it, in the order of memory.
  [[nodiscard]] Values table_values() const { return whole_.front().values(); }

  void check_faults(OutOfBounds out_of_bounds) const {
    for (std::size_t i = 0; i < strays_.size(); ++i) {
      const double fault = faults_.get(static_cast<std::int64_t>(i));
      const bool has_fault = out_of_bounds == OutOfBounds::Raise && !strays_[i].empty();
      REQUIRE((has_fault ? strays_[i].contains(fault) : fault == 0));
    }
  }

 private:
  std::deque<Tensor> whole_;  ///< The table first, and then the indices.

 public:
  ProgramBuilder builder;
  Tensor items;
  Tensor table;
  int loaded = 0;
  std::vector<int> indices;
  std::vector<const Tensor*> operands;
  std::vector<std::uint64_t> scalars;
  std::vector<std::int64_t> places;
  std::vector<bool> is_inside;

 private:
  Tensor make_table(Random& random, const TableCase& sizes, Dtype dtype, bool is_plain) {
    Shape shape(sizes.indexed_sizes.begin(), sizes.indexed_sizes.end());
    for (std::size_t axis = 0; axis < sizes.domain.size(); ++axis) {
      if ((sizes.walked >> axis & 1) != 0) shape.push_back(sizes.domain[axis]);
    }
    Strides strides = contiguous_strides(shape);
    if (!is_plain && random.one_in(2)) {
      std::exclusive_scan(shape.begin(), shape.end(), strides.begin(), std::int64_t{1},
                          std::multiplies());
    }
    Tensor view = whole_.emplace_back(dtype, Shape{element_count(shape)});
    view.fill(random, -9, 9);
    std::size_t next = 0;
    for (; next < sizes.indexed_sizes.size(); ++next)
      view.indexed_axes.push_back({shape[next], strides[next]});
    view.strides.clear();
    for (std::size_t axis = 0; axis < sizes.domain.size(); ++axis)
      view.strides.push_back((sizes.walked >> axis & 1) != 0 ? strides[next++] : 0);
    return view;
  }

  void add_index(const TableCase& sizes, IndexedAxis axis, bool strays, bool is_plain) {
    const Dtype dtype = random_.pick({Dtype::Int32, Dtype::UInt32, Dtype::Int64});
    Shape own = sizes.domain;
    for (std::size_t i = 0; i < own.size(); ++i) own[i] = (sizes.walked >> i & 1) != 0 ? 1 : own[i];
    Strides strides = is_plain ? contiguous_strides(own) : random_strides(random_, own, true);
    for (std::size_t i = 0; i < own.size(); ++i) strides[i] = own[i] == 1 ? 0 : strides[i];
    const Tensor& tensor = whole_.emplace_back(dtype, sizes.domain, strides);
    const std::int64_t margin = strays ? 2 : 0;
    const bool wraps = dtype != Dtype::UInt32 && (strays || random_.one_in(3));
    tensor.fill(random_, wraps ? -axis.size - margin : 0, axis.size - 1 + margin);
    Values values = tensor.values();

    const std::int64_t kind = is_plain ? 0 : random_.between(0, 7);
    if (kind == 7) {
      scalars.push_back(Scalar(values[0]).cast(dtype).bits());
      std::fill(values.begin(), values.end(), values[0]);
      indices.push_back(builder.scalar(dtype));
    } else if (kind == 6) {
      const std::vector<std::int64_t> offsets = tensor.offsets();
      values.assign(offsets.begin(), offsets.end());
      indices.push_back(builder.index(Dtype::Int32));
    } else {
      const int load = builder.load(dtype);
      indices.push_back(kind > 3 ? builder.map(MapOp::Maximum, dtype, {load, load}) : load);
    }
    if (kind != 7) operands.push_back(&tensor);

    std::set<double>& outside = strays_.emplace_back();
    for (std::size_t point = 0; point < places.size(); ++point) {
      const auto value = static_cast<std::int64_t>(values[point]);
      const std::int64_t index = value < 0 ? value + axis.size : value;
      places[point] += std::clamp<std::int64_t>(index, 0, axis.size - 1) * axis.stride;
      if (index >= 0 && index < axis.size) continue;
      is_inside[point] = false;
      outside.insert(values[point]);
    }
  }

  Random& random_;
  Tensor faults_;
  std::vector<std::set<double>> strays_;  ///< Of each index.
};

TableCase random_case(Random& random) {
  TableCase sizes;
  std::int64_t room = 4000;
  for (auto rank = random.between(1, 3); rank > 0; --rank) {
    const std::int64_t size =
        std::min(room, random.pick<std::int64_t>({1, 2, 3, 7, 16, 37, 130, 700}));
    sizes.domain.push_back(size);
    room /= size;
  }
  sizes.walked = random.bits() % (1U << sizes.domain.size());
  for (auto count = random.pick({1, 1, 2, 3}); count > 0; --count)
    sizes.indexed_sizes.push_back(random.pick({1, 3, 6}));
  return sizes;
}

void check_gather(Random& random, const TableCase& sizes, bool is_plain) {
  const Dtype dtype =
      random.pick({Dtype::Float32, Dtype::Float32, Dtype::BFloat16, Dtype::Int8, Dtype::Int64});
  const OutOfBounds out_of_bounds =
      random.pick({OutOfBounds::Ignore, OutOfBounds::Raise,
                   is_floating(dtype) ? OutOfBounds::Fill : OutOfBounds::Raise});
  Trial trial(random, sizes, dtype, is_plain);
  ProgramBuilder& builder = trial.builder;
  const int gathered = builder.gather(dtype, trial.indices, out_of_bounds);
  const Tensor copy(dtype, sizes.domain);
  const Tensor sum(dtype, sizes.domain, random_strides(random, sizes.domain, false));
  builder.store(gathered);
  builder.store(builder.map(MapOp::Add, dtype, {gathered, trial.loaded}));
  trial.operands.insert(trial.operands.end(), {&trial.table, &copy, &sum});

  const Values table = trial.table_values();
  Values expected(trial.places.size());
  Values sums = trial.items.values();
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const bool is_filled = out_of_bounds == OutOfBounds::Fill && !trial.is_inside[i];
    sums[i] += expected[i] = is_filled ? NAN : table[trial.places[i]];
  }
  for_each_target([&] {
    run_program(builder.program, trial.operands, 0, trial.scalars);
    REQUIRE(worst_difference(copy.values(), expected) == 0);
    REQUIRE(worst_difference(sum.values(), sums) == 0);
    trial.check_faults(out_of_bounds);
  });
}

double updated(ScatterOp op, double old, double item) {
  if (op == ScatterOp::Sum) return old + item;
  if (op == ScatterOp::Product) return old * item;
  if (op == ScatterOp::Max) return std::max(old, item);
  return op == ScatterOp::Min ? std::min(old, item) : item;
}

enum class Producer : std::uint8_t { None, Map, MapAndStore };

void check_scatter(Random& random, const TableCase& sizes, bool is_plain, ScatterOp op,
                   Producer producer) {
  const Dtype widest_integer = on_metal() ? Dtype::Int32 : Dtype::Int64;  // For its atomics.
  const Dtype dtype = op == ScatterOp::Overwrite
                          ? random.pick({Dtype::Float32, Dtype::Float16, Dtype::Int8, Dtype::Int64})
                          : tested(random.pick({Dtype::Float32, Dtype::Float32, Dtype::Int32,
                                                widest_integer, Dtype::Float64}));
  const OutOfBounds out_of_bounds = random.pick({OutOfBounds::Ignore, OutOfBounds::Raise});
  Trial trial(random, sizes, dtype, is_plain);
  ProgramBuilder& builder = trial.builder;
  if (op == ScatterOp::Product) trial.items.fill(random, 0, 1, -1);
  Values items = trial.items.values();
  std::vector<int> args = trial.indices;
  args.insert(args.begin(), producer == Producer::None
                                ? trial.loaded
                                : builder.map(MapOp::Negative, dtype, {trial.loaded}));
  for (double& item : items) item = producer == Producer::None ? item : -item;
  builder.scatter(op, args, out_of_bounds);
  trial.operands.push_back(&trial.table);
  const Tensor stored(dtype, sizes.domain);
  if (producer == Producer::MapAndStore) {
    builder.store(args[0]);
    trial.operands.push_back(&stored);
  }

  Values expected = trial.table_values();
  run_program(builder.program, trial.operands, 0, trial.scalars);
  const Values actual = trial.table_values();
  // Of the items that overwrite an element, any one may win.
  std::vector<bool> has_winner(expected.size());
  for (std::size_t i = 0; i < items.size(); ++i) {
    const std::int64_t place = trial.places[i];
    if (!trial.is_inside[i] || has_winner[place]) continue;
    expected[place] = updated(op, expected[place], items[i]);
    has_winner[place] = op == ScatterOp::Overwrite && items[i] == actual[place];
  }
  REQUIRE(worst_difference(actual, expected) == 0);
  if (producer == Producer::MapAndStore) REQUIRE(worst_difference(stored.values(), items) == 0);
  trial.check_faults(out_of_bounds);
}

TEST_CASE("fused gathers are right in every layout") {
  for (int seed = 0; seed < rounds(250, 10); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    check_gather(random, random_case(random), random.one_in(3));
  }
  Random random(0);
  check_gather(random, {{900, 64}, {500}, 2}, true);
  check_gather(random, {{40'000}, {5000}, 0}, true);
}

TEST_CASE("fused scatters are right in every layout") {
  for (int seed = 0; seed < rounds(200, 10); ++seed) {
    CAPTURE(seed);
    for_each_target([&] {
      Random random(seed);
      const TableCase sizes = random_case(random);
      const auto op = static_cast<ScatterOp>(random.between(0, 4));
      check_scatter(random, sizes, random.one_in(3), op, static_cast<Producer>(seed % 3));
    });
  }
}

// A GPU has other forms for these, which fused_forms_test.cpp reaches.
TEST_CASE("large scatters are right with many collisions, with wide rows and with large tables" *
          doctest::skip(on_gpu())) {
  const TableCase cases[] = {{{60'000}, {10}, 0},      {{4000, 16}, {8}, 2},
                             {{1500, 40}, {1200}, 2},  {{3, 40'000}, {2}, 2},
                             {{50'000}, {300'000}, 0}, {{20, 5000}, {4000}, 1},
                             {{20'000, 3}, {40, 5}, 2}};
  Random random(1);
  for (const TableCase& sizes : cases) {
    INFO(to_string(sizes.domain));
    check_scatter(random, sizes, true, ScatterOp::Sum, Producer::None);
    check_scatter(random, sizes, true, random.pick({ScatterOp::Sum, ScatterOp::Max}),
                  Producer::Map);
    check_scatter(random, sizes, true, random.pick({ScatterOp::Min, ScatterOp::Overwrite}),
                  Producer::MapAndStore);
  }
}

TEST_CASE("rows go from one table to another, weighted on their way") {
  constexpr std::int64_t nodes = 700;
  constexpr std::int64_t edges = 2500;
  constexpr std::int64_t width = 24;
  Random random(2);
  const Tensor sources(Dtype::Int32, {edges, width}, {1, 0});
  const Tensor targets(Dtype::Int32, {edges, width}, {1, 0});
  const Tensor weights(Dtype::Float32, {edges, width}, {1, 0});
  const Tensor x(Dtype::Float32, {nodes, width});
  const Tensor out(Dtype::Float32, {nodes, width});
  for (const Tensor* index : {&sources, &targets}) index->fill(random, 0, nodes - 1);
  for (const Tensor* values : {&weights, &x, &out}) values->fill(random, -3, 3);
  Values expected = out.values();
  for (std::int64_t i = 0; i < edges * width; ++i) {
    const auto place = [&](const Tensor& index) {
      return static_cast<std::int64_t>(index.get(i / width)) * width + i % width;
    };
    expected[place(targets)] += x.get(place(sources)) * weights.get(i / width);
  }
  Tensor from = x;
  Tensor to = out;
  from.strides = to.strides = {0, 1};
  from.indexed_axes = to.indexed_axes = {{nodes, width}};

  ProgramBuilder builder;
  const int gathered =
      builder.gather(Dtype::Float32, {builder.load(Dtype::Int32)}, OutOfBounds::Ignore);
  const int message =
      builder.map(MapOp::Multiply, Dtype::Float32, {gathered, builder.load(Dtype::Float32)});
  builder.scatter(ScatterOp::Sum, {message, builder.load(Dtype::Int32)}, OutOfBounds::Ignore);
  run_program(builder.program, {&sources, &from, &weights, &targets, &to});
  CHECK(worst_difference(out.values(), expected) == 0);
}

}  // namespace
}  // namespace ferrule::detail::testing
