// The sorted rows themselves, for 32-bit numbers, with no indices to carry along.
#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/quicksort.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t task_elements = 16 * 1024;

struct Plan {
  Dtype dtype;
  std::int64_t rows;
  std::int64_t length;
};

/// Splits until every thread has several ranges.
void sort_together(Dtype dtype, const KeyRange& whole) {
  std::vector<KeyRange> ranges{whole};
  const std::int64_t wanted = std::min<std::int64_t>(4 * pool_size(), whole.count / task_elements);
  while (std::ssize(ranges) < wanted) {
    std::vector<KeyRange> halves(2 * ranges.size());
    parallel_for(std::ssize(ranges), [&](std::int64_t i) {
      if (ranges[i].count > 0) std::ranges::copy(split_keys(dtype, ranges[i]), &halves[2 * i]);
    });
    ranges = std::move(halves);
  }
  parallel_for(std::ssize(ranges), [&](std::int64_t i) { sort_keys(dtype, ranges[i]); });
}

/// The two zeros are equal, as are all NaNs, so they stay in the order in which they came.
void restore_ties(std::span<const float> row, std::span<float> sorted) {
  const auto is_nan = [](float x) { return std::isnan(x); };
  if (is_nan(sorted.back()))
    std::ranges::copy_if(row, std::ranges::partition_point(sorted, std::not_fn(is_nan)), is_nan);
  const auto zeros = std::ranges::lower_bound(sorted, 0.0F);
  if (zeros != sorted.end() && *zeros == 0 && std::signbit(*zeros))
    std::ranges::copy_if(row, zeros, [](float x) { return x == 0; });
}

void run(const Launch& launch) {
  const auto& plan = launch.value<Plan>(3);
  const std::int64_t length = plan.length;
  const bool shares_rows = plan.rows < 2 * pool_size() && length >= 2 * task_elements;
  const auto sort_rows = [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t at = first * length; at < last * length; at += length) {
      Key* const result = launch.pointer<Key>(1) + at;
      const KeyRange range{result, launch.pointer<Key>(2) + first * length, result, length};
      const auto take = [&](std::int64_t begin, std::int64_t end) {
        write_keys(plan.dtype, launch.pointer<const Key>(0) + at + begin, end - begin,
                   result + begin);
      };
      if (shares_rows) {
        parallel_ranges(length, 4 * task_elements, take);
        sort_together(plan.dtype, range);
      } else {
        take(0, length);
        sort_keys(plan.dtype, range);
      }
      if (plan.dtype != Dtype::Float32) continue;
      restore_ties(std::span(launch.pointer<const float>(0) + at, length),
                   std::span(launch.pointer<float>(1) + at, length));
    }
  };
  if (shares_rows) return sort_rows(0, plan.rows);
  parallel_ranges(plan.rows, task_elements / length, sort_rows);
}

}  // namespace

bool encode_sort(Encoder& encoder, const ArgSortLaunch& launch, Location sorted) {
  if (size_of(launch.dtype) != sizeof(Key)) return false;
  static const auto& pipelines = *new PipelinesByDtype("sort", run);
  encoder.commands().dispatch(pipelines[launch.dtype], {}, {},
                              {launch.input.read(), sorted.write(), launch.out.write(),
                               Arg::value(Plan{launch.dtype, launch.rows, launch.length})},
                              {product(launch.rows, launch.length, 2 * sizeof(Key)), 0});
  return true;
}

}  // namespace ferrule::detail::cpu
