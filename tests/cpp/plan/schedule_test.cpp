// The pure parts of planning: the order of steps, the arena, and layouts.
#include "plan/schedule/order.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "graph/layout.h"
#include "plan/schedule/arena.h"

namespace ferrule::detail {
namespace {

std::vector<int> in_given_order(std::size_t count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<std::int64_t> offsets_of(const Shape& shape, const Strides& strides) {
  std::vector<std::int64_t> offsets{0};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::vector<std::int64_t> next;
    for (const std::int64_t offset : offsets) {
      for (std::int64_t i = 0; i < shape[axis]; ++i) next.push_back(offset + i * strides[axis]);
    }
    offsets = std::move(next);
  }
  return offsets;
}

}  // namespace

TEST_CASE("terms of a running sum are made just before they are added") {
  constexpr int terms = 10;
  std::vector<Task> tasks;  // Task i writes value i.
  for (int i = 0; i < terms; ++i) tasks.push_back({{}, {i}});
  for (int i = 1; i < terms; ++i)
    tasks.push_back({{i, i == 1 ? 0 : terms + i - 2}, {terms + i - 1}});
  const std::vector<TaskValue> values(tasks.size(), {100, false});
  CHECK(peak_bytes(tasks, values, in_given_order(tasks.size())) == 1100);
  CHECK(peak_bytes(tasks, values, order_for_lowest_peak(tasks, values)) == 300);
}

TEST_CASE("any order keeps dependencies and effects, and is never worse than the given one") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Task> tasks;
    std::vector<TaskValue> values;
    for (int i = 0; i < 30; ++i) {
      Task& task = tasks.emplace_back(Task{{}, {i}, random() % 5 == 0});
      for (int earlier = 0; earlier < i; ++earlier) {
        if (random() % i < 1) task.reads.push_back(earlier);
      }
      values.push_back({1 + random() % 100, random() % 8 == 0});
    }
    const std::vector<int> order = order_for_lowest_peak(tasks, values);
    const std::vector<int> given = in_given_order(tasks.size());
    REQUIRE(std::is_permutation(order.begin(), order.end(), given.begin(), given.end()));
    CHECK(peak_bytes(tasks, values, order) <= peak_bytes(tasks, values, given));
    int last_effect = -1;
    bool is_sound = true;
    for (auto task = order.begin(); task != order.end(); ++task) {
      for (const int value : tasks[*task].reads)
        is_sound &= std::find(order.begin(), task, value) != task;
      if (tasks[*task].has_effect) is_sound &= std::exchange(last_effect, *task) < *task;
    }
    CHECK(is_sound);
  }
}

TEST_CASE("temporaries share memory only when their steps do not overlap") {
  Arena arena;
  CHECK(arena.add(1000, 0, 1) == 0);
  CHECK(arena.add(10, 1, 5) == 1024);
  CHECK(arena.add(2000, 2, 3) == 1280);
  CHECK(arena.add(512, 2, 2) == 0);
  CHECK(arena.add(512, 2, 4) == 512);
  CHECK(arena.add(2000, 4, 4) == 1280);
  CHECK(arena.size_bytes() == 3328);
}

TEST_CASE("a reshape is a view exactly when strides can give its offsets") {
  const std::vector<Shape> shapes{{24},         {4, 6},     {6, 4}, {2, 3, 4},
                                  {4, 1, 3, 2}, {2, 12, 1}, {3, 8}};
  std::mt19937 random(2);
  int views = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const Shape& from = shapes[random() % shapes.size()];
    const Shape& to = shapes[random() % shapes.size()];
    Strides strides = contiguous_strides(from);
    for (std::int64_t& stride : strides) {
      if (random() % 3 == 0) stride *= static_cast<int>(random() % 4) - 1;
    }
    const std::vector<std::int64_t> offsets = offsets_of(from, strides);
    // The only candidate: each axis steps as the offsets do at its first step.
    Strides candidate = contiguous_strides(to);
    for (std::int64_t& stride : candidate) stride = offsets[stride % offsets.size()];
    const std::optional<Strides> found = reshaped_strides(from, strides, to);
    REQUIRE(found.has_value() == (offsets_of(to, candidate) == offsets));
    if (found) REQUIRE(offsets_of(to, *found) == offsets);
    views += found ? 1 : 0;
  }
  CHECK(views > 200);
}

}  // namespace ferrule::detail
