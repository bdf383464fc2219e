// The order of each row: a radix sort of integer ranks, or for a short row comparisons.
#include <algorithm>
#include <atomic>
#include <bit>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "base/cancellation.h"
#include "base/convert.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/sort/ranks.h"
#include "kernels/cpu/sort/short_sort.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/sort.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t task_elements = 4096;
constexpr std::int64_t shortest_for_radix = 48;
constexpr std::int64_t part_elements = 32 * 1024;
constexpr int widest_digit = 11;

using Places = std::array<std::uint32_t, 1 << widest_digit>;

struct Plan {
  Dtype dtype;
  std::int64_t rows;
  std::int64_t length;
  std::int64_t tasks;
  std::int64_t parts;  ///< Above 1, the rows come one at a time, each shared by this many threads.
};

template <typename Rank>
struct Entry {
  Rank rank;
  std::uint32_t index;

  bool operator<(const Entry& other) const {
    return std::pair(rank, index) < std::pair(other.rank, other.index);
  }
};

/// By the bits that differ among the ranks. Each part counts its own digits, and then knows where
/// they go.
template <typename Rank>
void order_by_radix(Entry<Rank>* entries, Entry<Rank>* spare, std::int64_t count,
                    std::span<Places> places, std::uint32_t* out) {
  const Rank mask = (Rank{1} << (count < 2048 ? 8 : widest_digit)) - 1;
  const std::int64_t parts = std::ssize(places);
  const auto in_parts = [&](const auto& body) {
    parallel_for(parts, [&](std::int64_t part) {
      const auto own_body = body;  // The loops' stores cannot alias a copy's captures.
      own_body(places[part], count * part / parts, count * (part + 1) / parts);
    });
  };
  std::atomic<Rank> differing_anywhere = 0;
  in_parts([&](Places& /*own*/, std::int64_t begin, std::int64_t end) {
    Rank differing = 0;
    for (std::int64_t i = begin; i < end; ++i) differing |= entries[i].rank ^ entries[0].rank;
    differing_anywhere |= differing;
  });
  // Nearly all 64-bit ranks differ in their high bits, and those that do not are sorted afterwards.
  const int skipped =
      std::max(0, static_cast<int>(std::bit_width(differing_anywhere.load())) - 3 * widest_digit);
  for (Rank differing = differing_anywhere >> skipped << skipped; differing != 0;
       std::swap(entries, spare)) {
    const int shift = std::countr_zero(differing);
    differing &= ~(mask << shift);
    in_parts([=](Places& own, std::int64_t begin, std::int64_t end) {
      std::fill_n(own.begin(), mask + 1, 0);
      for (std::int64_t i = begin; i < end; ++i) ++own[entries[i].rank >> shift & mask];
    });
    std::uint32_t next = 0;
    if (parts == 1) std::exclusive_scan(&places[0][0], &places[0][mask] + 1, &places[0][0], next);
    for (Rank digit = 0; parts > 1 && digit <= mask; ++digit) {
      for (Places& own : places) next += std::exchange(own[digit], next);
    }
    in_parts([=](Places& own, std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i)
        spare[own[entries[i].rank >> shift & mask]++] = entries[i];
    });
  }
  in_parts([=](Places& /*own*/, std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) out[i] = entries[i].index;
  });
  for (std::int64_t first = 0, end = 1; skipped != 0 && first < count; first = end++) {
    while (end < count && (entries[end].rank ^ entries[first].rank) >> skipped == 0) ++end;
    if (end - first == 1) continue;
    if (end - first < shortest_for_radix) {
      std::sort(entries + first, entries + end);
      for (std::int64_t i = first; i < end; ++i) out[i] = entries[i].index;
    } else {
      order_by_radix(entries + first, spare + first, end - first, places.first(1), out + first);
    }
  }
}

template <typename T>
void sort_rows(const Launch& launch, const Plan& plan, std::int64_t task) {
  const std::int64_t length = plan.length;
  auto* entries = launch.pointer<Entry<RankOf<T>>>(2) + task * 2 * length;
  const std::unique_ptr<Places[]> places(new Places[plan.parts]);
  for (std::int64_t row = plan.rows * task / plan.tasks; row < plan.rows * (task + 1) / plan.tasks;
       ++row) {
    cancellation_point();
    const T* values = launch.pointer<const T>(0) + row * length;
    parallel_ranges(length, length / plan.parts, [=](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i)
        entries[i] = {rank_of(values[i]), static_cast<std::uint32_t>(i)};
    });
    std::uint32_t* out = launch.pointer<std::uint32_t>(1) + row * length;
    if (sizeof(RankOf<T>) == 4 && length <= longest_counted) {
      std::array<std::uint32_t, longest_counted> ranks{};
      for (std::int64_t i = 0; i < length; ++i) ranks[i] = entries[i].rank;
      order_by_counting(ranks.data(), length, out);
    } else if (length < shortest_for_radix) {
      std::sort(entries, entries + length);
      for (std::int64_t i = 0; i < length; ++i) out[i] = entries[i].index;
    } else {
      order_by_radix(entries, entries + length, length, {places.get(), places.get() + plan.parts},
                     out);
    }
  }
}

void run(const Launch& launch) {
  const auto& plan = launch.value<Plan>(3);
  if (const ShortRows rows{plan.dtype, plan.rows, plan.length}; rows.suit())
    return order_short_rows(rows, launch.pointer<const std::byte>(0),
                            launch.pointer<std::uint32_t>(1));
  parallel_for(plan.tasks, [&](std::int64_t task) {
    visit_dtype(plan.dtype, [&]<typename T>(std::type_identity<T>) {
      if constexpr (!is_complex_type<T>) sort_rows<T>(launch, plan, task);
    });
  });
}

}  // namespace

void CpuKernels::arg_sort(Encoder& encoder, const SortLaunch& launch) const {
  static const auto& pipelines = *new PipelinesByDtype("argsort", run);
  const std::int64_t elements = launch.rows * launch.length;
  const std::int64_t parts = std::min<std::int64_t>(pool_size(), launch.length / part_elements);
  const bool shares_rows = parts > launch.rows;
  const Plan plan{launch.dtype, launch.rows, launch.length,
                  shares_rows ? 1
                              : std::min<std::int64_t>(
                                    {launch.rows, pool_size(), ceil_div(elements, task_elements)}),
                  shares_rows ? parts : 1};
  const std::size_t entry_bytes = size_of(launch.dtype) == 8 ? 16 : 8;
  const Location scratch = encoder.scratch(product(plan.tasks, 2, launch.length, entry_bytes));
  encoder.commands().dispatch(
      pipelines[launch.dtype], {}, {},
      {launch.input.read(), launch.out.write(), scratch.write(), Arg::value(plan)},
      {product(elements, size_of(launch.dtype) + sizeof(std::uint32_t)), 0});
}

}  // namespace ferrule::detail::cpu
