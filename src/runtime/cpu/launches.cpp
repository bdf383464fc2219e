#include "runtime/cpu/launches.h"

#include <typeinfo>

#include "base/cancellation.h"
#include "base/sizes.h"
#include "base/thread_pool.h"
#include "runtime/queue/hazards.h"

namespace ferrule::detail {
namespace {

/// A smaller launch is over before another thread has its data.
constexpr std::uint64_t fewest_bytes = 32 * kibibyte;
constexpr std::uint64_t most_bytes = mebibyte;
constexpr std::size_t fewest_launches = 4;
/// A thread takes from 10 ms to 2 s over this cost, so handing the work over adds 1% at the most.
constexpr std::uint64_t cost_of_a_moment = std::uint64_t{1} << 27;

class ReentrantKernel final : public Kernel {
 public:
  ReentrantKernel(std::string name, std::function<void(const Launch&)> function)
      : Kernel(std::move(name), {.device = DeviceId{}}), function_(std::move(function)) {}

  void launch(const Launch& launch, void* /*native_queue*/) const override { function_(launch); }

 private:
  std::function<void(const Launch&)> function_;
};

/// In element-wise ops. The multiply-adds of the other kernels are far quicker.
std::uint64_t cost_of(const Launch& launch) {
  const std::uint64_t flops = launch.work.flops;
  const bool counts_in_full = flops > mebibyte && typeid(*launch.kernel) == typeid(ReentrantKernel);
  return launch.work.bytes + (counts_in_full ? flops : flops / 32);
}

bool suits_one_thread(const Launch& launch) {
  return launch.work.bytes >= fewest_bytes && launch.work.bytes <= most_bytes &&
         typeid(*launch.kernel) == typeid(ReentrantKernel);
}

}  // namespace

Pipeline reentrant_pipeline(std::string name, std::function<void(const Launch&)> function) {
  return Pipeline(std::make_shared<ReentrantKernel>(std::move(name), std::move(function)));
}

bool takes_long_on_host(std::span<const Launch> launches) {
  std::uint64_t cost = 0;
  for (const Launch& launch : launches) cost += cost_of(launch);
  return cost / cost_of_a_moment >= static_cast<std::uint64_t>(pool_size());
}

void run_on_host(std::span<const Launch> launches) {
  const auto run = [&](std::size_t i) { launches[i].kernel->launch(launches[i], nullptr); };
  Hazards hazards;
  Cancellation* const cancellation = current_cancellation();
  while (!launches.empty()) {
    if (cancellation != nullptr) {
      cancellation_point();
      cancellation->tasks = static_cast<std::int64_t>(cost_of(launches[0]) / cost_of_a_moment * 4);
    }
    hazards.clear();
    std::size_t count = 0;
    while (launches.size() >= fewest_launches && count < launches.size() &&
           suits_one_thread(launches[count]) && !hazards.add(launches[count].args))
      ++count;
    if (count >= fewest_launches) {
      parallel_for(static_cast<std::int64_t>(count), run);
    } else {
      count = 1;
      run(0);
    }
    launches = launches.subspan(count);
  }
}

}  // namespace ferrule::detail
