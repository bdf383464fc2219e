#include "runtime/cpu/launches.h"

#include <typeinfo>

#include "base/sizes.h"
#include "base/thread_pool.h"
#include "runtime/queue/hazards.h"

namespace ferrule::detail {
namespace {

/// A smaller launch is over before another thread has its data.
constexpr std::uint64_t fewest_bytes = 32 * kibibyte;
constexpr std::uint64_t most_bytes = mebibyte;
constexpr std::size_t fewest_launches = 4;

class ReentrantKernel final : public Kernel {
 public:
  ReentrantKernel(std::string name, std::function<void(const Launch&)> function)
      : Kernel(std::move(name), {.device = DeviceId{}}), function_(std::move(function)) {}

  void launch(const Launch& launch, void* /*native_queue*/) const override { function_(launch); }

 private:
  std::function<void(const Launch&)> function_;
};

bool suits_one_thread(const Launch& launch) {
  return launch.work.bytes >= fewest_bytes && launch.work.bytes <= most_bytes &&
         typeid(*launch.kernel) == typeid(ReentrantKernel);
}

}  // namespace

Pipeline reentrant_pipeline(std::string name, std::function<void(const Launch&)> function) {
  return Pipeline(std::make_shared<ReentrantKernel>(std::move(name), std::move(function)));
}

void run_on_host(std::span<const Launch> launches) {
  const auto run = [&](std::size_t i) { launches[i].kernel->launch(launches[i], nullptr); };
  Hazards hazards;
  while (!launches.empty()) {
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
