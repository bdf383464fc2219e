// Measures what the processor and its memory can do, for the profile. The system does not say.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>

#include "base/sizes.h"
#include "base/thread_pool.h"
#include "kernels/cpu/simd/targets.h"
#include "runtime/compile/library.h"
#include "runtime/profile/capture.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/ceilings.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Runs enough independent multiply-adds to fill the units, and returns how many operations.
double multiply_and_add(volatile float* sink) {
  constexpr int chains = 12;
  constexpr int rounds = 200'000;
  const hn::ScalableTag<float> d;
  const auto factor = hn::Set(d, *sink);
  hn::Vec<decltype(d)> sums[chains];
#pragma GCC unroll 12
  for (int i = 0; i < chains; ++i) sums[i] = hn::Iota(d, i);
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::MulAdd(sum, factor, factor);
  }
#pragma GCC unroll 12
  for (const auto& sum : sums) *sink = hn::GetLane(sum);
  return 2.0 * chains * rounds * static_cast<double>(hn::Lanes(d));
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail {
namespace cpu {
namespace {

HWY_EXPORT(multiply_and_add);

/// The highest of a few runs of `job`, which returns how much it did.
template <typename Job>
double best_rate(Job job) {
  double best = 0;
  for (int run = 0; run < 4; ++run) {
    const double start = host_seconds();
    const double amount = job();
    best = std::max(best, amount / (host_seconds() - start));
  }
  return best;
}

double measure_flops() {
  return best_rate([] {
    std::atomic<std::uint64_t> operations = 0;
    parallel_for(4 * pool_size(), [&](std::int64_t /*task*/) {
      volatile float sink = 0.5F;
      operations += static_cast<std::uint64_t>(HWY_DYNAMIC_DISPATCH(multiply_and_add)(&sink));
    });
    return static_cast<double>(operations);
  });
}

/// A copy, counting bytes read and written. Its memory stays out of the statistics, so that
/// profiling changes no peak; it is taken only if the limit has room for it.
double measure_bandwidth() {
  constexpr std::size_t half = 128 * mebibyte;
  constexpr std::size_t piece = 4 * mebibyte;
  const MemoryStats stats = Device::cpu().memory();
  if (stats.active_with_mapped + stats.cache + stats.fragmented + 2 * half > stats.memory_limit) {
    return 0;
  }
  const std::unique_ptr<char[]> memory(new char[2 * half]);
  std::memset(memory.get(), 1, 2 * half);
  return best_rate([&] {
    parallel_for(half / piece, [&](std::int64_t task) {
      std::memcpy(&memory[half + task * piece], &memory[task * piece], piece);
    });
    return 2.0 * half;
  });
}

}  // namespace
}  // namespace cpu

Ceilings measure_cpu_ceilings() { return {cpu::measure_bandwidth(), cpu::measure_flops()}; }

}  // namespace ferrule::detail
#endif
