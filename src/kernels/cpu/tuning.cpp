#include "kernels/cpu/tuning.h"

#include <atomic>

#include "kernels/cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/tuning.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

std::int64_t find_vector_bytes() { return HWY_LANES(std::uint8_t); }

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {
namespace {

HWY_EXPORT(find_vector_bytes);

std::atomic<std::optional<ReadOrder>> selected_fetching{std::nullopt};

}  // namespace

std::int64_t vector_bytes() { return HWY_DYNAMIC_DISPATCH(find_vector_bytes)(); }

ReadOrder best_fetching() {
  if (const std::optional<ReadOrder> selected = selected_fetching) return *selected;
#ifdef __x86_64__
  if (__builtin_cpu_is("intel")) return ReadOrder::ManyRuns;
#endif
  // Of AMD's cores, those from Zen 4 on have AVX-512.
  return vector_bytes() >= 64 ? ReadOrder::OneRun : ReadOrder::FewRuns;
}

void select_fetching(std::optional<ReadOrder> fetching) { selected_fetching = fetching; }

}  // namespace ferrule::detail::cpu
#endif
