// The sorted rows themselves, for 32-bit numbers, with no indices to carry along.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/sort/quicksort.h"
#include "kernels/cpu/sort/short_sort.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/sort.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t task_elements = 16 * 1024;

struct Plan {
  Dtype dtype;
  std::int64_t rows;
  std::int64_t length;
};

/// A sample sort of one row. Each *chunk* of it is split by the same pivots, in one thread's cache.
/// The pieces between two pivots are a *bucket*, which is then brought together and sorted.
class SharedSort {
 public:
  SharedSort(Dtype dtype, const Key* numbers, const KeyRange& row)
      : dtype_(dtype),
        numbers_(numbers),
        row_(row),
        buckets_(static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(
            std::min<std::int64_t>({4 * pool_size(), row.count / task_elements, most_buckets}))))),
        chunks_(std::min<std::int64_t>(2 * pool_size(), buckets_)),
        cuts_(chunks_ * (buckets_ + 1)) {}

  void run() {
    choose_pivots();
    parallel_for(chunks_, [&](std::int64_t chunk) { split_chunk(chunk); });
    std::vector<std::int64_t> starts(buckets_ + 1);
    for (std::int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const std::int64_t* cuts = cuts_of(chunk);
      for (std::int64_t i = 1; i <= buckets_; ++i) starts[i] += cuts[i] - cuts[0];
    }
    parallel_for(buckets_, [&](std::int64_t i) {
      Key* to = row_.result + starts[i];
      for (std::int64_t chunk = 0; chunk < chunks_; ++chunk)
        to = std::copy(row_.spare + cuts_of(chunk)[i], row_.spare + cuts_of(chunk)[i + 1], to);
    });
    parallel_for(buckets_, [&](std::int64_t i) {
      Key* const keys = row_.result + starts[i];
      sort_keys(dtype_, {keys, row_.spare + starts[i], keys, starts[i + 1] - starts[i]});
    });
  }

 private:
  static constexpr std::int64_t most_buckets = 128;
  static constexpr std::int64_t samples_for_bucket = 32;

  /// Where in the row each of the chunk's pieces starts, and the last ends.
  std::int64_t* cuts_of(std::int64_t chunk) { return &cuts_[chunk * (buckets_ + 1)]; }

  void choose_pivots() {
    const std::int64_t count = buckets_ * samples_for_bucket;
    const std::int64_t step = (row_.count / count - 1) | 1;
    std::vector<Key> sample(2 * count);
    for (std::int64_t i = 0; i < count; ++i)
      std::memcpy(&sample[i], numbers_ + i * step, sizeof(Key));
    write_keys(dtype_, sample.data(), count, sample.data());
    sort_keys(Dtype::Int32, {sample.data(), sample.data() + count, sample.data(), count});
    for (std::int64_t i = 0; i < buckets_; ++i) pivots_.push_back(sample[i * samples_for_bucket]);
  }

  /// It leaves the pieces in the spare array.
  void split_chunk(std::int64_t chunk) {
    std::int64_t* const cuts = cuts_of(chunk);
    cuts[0] = row_.count * chunk / chunks_;
    cuts[buckets_] = row_.count * (chunk + 1) / chunks_;
    Key* from = row_.spare;
    Key* to = row_.result;
    if (std::countr_zero(static_cast<std::uint64_t>(buckets_)) % 2 != 0) std::swap(from, to);
    write_keys(dtype_, numbers_ + cuts[0], cuts[buckets_] - cuts[0], from + cuts[0]);
    split_pieces(cuts, 0, buckets_, from, to);
  }

  void split_pieces(std::int64_t* cuts, std::int64_t first, std::int64_t last, Key* from, Key* to) {
    if (last - first == 1) return;
    const std::int64_t middle = (first + last) / 2;
    const KeyRange range{from + cuts[first], to + cuts[first], nullptr, cuts[last] - cuts[first]};
    cuts[middle] = cuts[first] + partition_keys(range, pivots_[middle]);
    split_pieces(cuts, first, middle, to, from);
    split_pieces(cuts, middle, last, to, from);
  }

  Dtype dtype_;
  const Key* numbers_;
  KeyRange row_;
  std::int64_t buckets_;  ///< A power of two.
  std::int64_t chunks_;
  std::vector<std::int64_t> cuts_;
  std::vector<Key> pivots_;  ///< The keys of each bucket are above its own, but for the first.
};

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
  // From about 24 on, a row's sorting network is quicker.
  if (const ShortRows rows{
          .dtype = plan.dtype, .rows = plan.rows, .length = length, .gives_elements = true};
      rows.suit() && length <= 24)
    return order_short_rows(rows, launch.pointer<const std::byte>(0),
                            launch.pointer<std::uint32_t>(1));
  const bool shares_rows =
      pool_size() > 1 && plan.rows < 2 * pool_size() && length >= 2 * task_elements;
  const auto sort_rows = [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t at = first * length; at < last * length; at += length) {
      Key* const result = launch.pointer<Key>(1) + at;
      const KeyRange range{result, launch.pointer<Key>(2) + first * length, result, length};
      const Key* const numbers = launch.pointer<const Key>(0) + at;
      if (shares_rows) {
        SharedSort(plan.dtype, numbers, range).run();
      } else {
        write_keys(plan.dtype, numbers, length, result);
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

void CpuKernels::sort(Encoder& encoder, const SortLaunch& launch) const {
  const Location spare = encoder.scratch(launch.rows * launch.length * sizeof(Key));
  static const auto& pipelines = *new PipelinesByDtype("sort", run);
  encoder.commands().dispatch(pipelines[launch.dtype], {}, {},
                              {launch.input.read(), launch.out.write(), spare.write(),
                               Arg::value(Plan{launch.dtype, launch.rows, launch.length})},
                              {product(launch.rows, launch.length, 2 * sizeof(Key)), 0});
}

}  // namespace ferrule::detail::cpu
