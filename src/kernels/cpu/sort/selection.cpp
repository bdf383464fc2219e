// Selection: finds the key at a place of each row, and then which elements lie on each side of it.
#include <algorithm>

#include "base/cancellation.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/sort/quickselect.h"
#include "kernels/cpu/sort/ranks.h"
#include "kernels/cpu/sort/short_sort.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/selection.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t task_elements = 8192;

struct Plan {
  SelectionShape shape;
  std::int64_t tasks;
};

/// Of one task: three rows of 32-bit keys, or one of 64-bit ones.
std::int64_t scratch_keys(const SelectionShape& shape) {
  return round_up<std::int64_t>(3 * shape.length, line_bytes / sizeof(Key));
}

template <typename T>
void select_narrow(const SelectionShape& shape, const T* values, Key* keys, std::uint32_t* out) {
  if constexpr (sizeof(T) == 4 || is_half_type<T>) {
    write_stable_keys(shape.dtype, values, shape.length, keys);
  } else {
    std::copy_n(values, shape.length, keys);
  }
  if (!shape.is_sorted()) return select_keys(shape, keys, keys + shape.length, out);
  std::array<std::uint32_t, longest_counted> chosen;
  std::array<std::uint32_t, longest_counted> ranks;
  const std::int64_t count = shape.count();
  select_keys(shape, keys, keys + shape.length, chosen.data());
  for (std::int64_t i = 0; i < count; ++i) ranks[i] = rank_of(keys[chosen[i]]);
  order_by_counting(ranks.data(), count, out);
  for (std::int64_t i = 0; i < count; ++i) out[i] = chosen[out[i]];
}

template <typename T>
void select_wide(const SelectionShape& shape, const T* values, std::uint64_t* ranks,
                 std::uint32_t* out) {
  std::transform(values, values + shape.length, ranks, rank_of<T>);
  std::nth_element(ranks, ranks + shape.kth, ranks + shape.length);
  const std::uint64_t threshold = ranks[shape.kth];
  Placer placer(shape, std::count(ranks, ranks + shape.kth, threshold), out);
  for (std::int64_t i = 0; i < shape.length; ++i) placer.place(rank_of(values[i]), threshold, i);
  if (!shape.is_sorted()) return;
  std::sort(out, out + shape.count(), [&](std::uint32_t a, std::uint32_t b) {
    return std::pair(rank_of(values[a]), a) < std::pair(rank_of(values[b]), b);
  });
}

template <typename T>
void select_rows(const Launch& launch, const Plan& plan, std::int64_t task) {
  const SelectionShape& shape = plan.shape;
  Key* const keys = launch.pointer<Key>(2) + task * scratch_keys(shape);
  for (std::int64_t row = shape.rows * task / plan.tasks;
       row < shape.rows * (task + 1) / plan.tasks; ++row) {
    cancellation_point();
    const T* values = launch.pointer<const T>(0) + row * shape.length;
    std::uint32_t* out = launch.pointer<std::uint32_t>(1) + row * shape.count();
    if constexpr (sizeof(T) == 8) {
      select_wide(shape, values, reinterpret_cast<std::uint64_t*>(keys), out);
    } else {
      select_narrow(shape, values, keys, out);
    }
  }
}

void run(const Launch& launch) {
  const auto& plan = launch.value<Plan>(3);
  const SelectionShape& shape = plan.shape;
  if (const ShortRows rows{shape.dtype, shape.rows, shape.length, shape.first(), shape.count(),
                           false, shape.kind == SelectionKind::Partition ? shape.kth : -1};
      rows.suit())
    return order_short_rows(rows, launch.pointer<const std::byte>(0),
                            launch.pointer<std::uint32_t>(1));
  parallel_for(plan.tasks, [&](std::int64_t task) {
    visit_dtype(shape.dtype, [&]<typename T>(std::type_identity<T>) {
      if constexpr (!is_complex_type<T>) select_rows<T>(launch, plan, task);
    });
  });
}

}  // namespace

bool CpuKernels::has_selection(const SelectionShape& shape) const {
  return !shape.is_sorted() || shape.count() <= longest_counted;
}

void CpuKernels::select(Encoder& encoder, const SelectionLaunch& launch) const {
  static const auto& pipelines = *new PipelinesByDtype("select", run);
  const SelectionShape& shape = launch.shape;
  const Plan plan{
      shape, std::min<std::int64_t>(
                 {shape.rows, pool_size(), ceil_div(shape.rows * shape.length, task_elements)})};
  const Location scratch = encoder.scratch(product(plan.tasks, scratch_keys(shape), sizeof(Key)));
  encoder.commands().dispatch(
      pipelines[shape.dtype], {}, {},
      {launch.input.read(), launch.out.write(), scratch.write(), Arg::value(plan)}, launch.work());
}

}  // namespace ferrule::detail::cpu
