#include "plan/preparing.h"

#include <algorithm>

#include "base/thread_pool.h"
#include "kernels/backlog.h"
#include "plan/fit/dry_run.h"

namespace ferrule::detail {

void prepare_kernels(const Tape& tape, const Plan& plan) {
  if (plan.is_prepared.load(std::memory_order_relaxed)) return;
  const auto compiles = [](const Step& step) { return step.device != cpu; };
  if (std::count_if(plan.steps.begin(), plan.steps.end(), compiles) > 1) {
    Backlog backlog;
    dry_run(tape, plan, {},
            {.length = Stager::Length::ManySteps, .is_exact = true, .backlog = &backlog});
    parallel_for(std::ssize(backlog.builds()), [&](std::int64_t i) { backlog.builds()[i](); });
  }
  plan.is_prepared.store(true, std::memory_order_relaxed);
}

}  // namespace ferrule::detail
