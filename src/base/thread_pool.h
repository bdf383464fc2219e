// The process's one fork-join pool.
//
// It is made for kernels: a job lasts from microseconds to seconds, its tasks are independent, and
// the next job often follows at once. The caller works too. Each thread has a share of the tasks,
// and then helps with the others', so a worker that the system has set aside holds up one at the
// most.
#pragma once

#include <cstdint>

namespace ferrule::detail {

/// The threads that may share one job, the caller included. It never changes.
int pool_size();

/// In a task, a number below `pool_size()` that no other thread of the same job has.
int pool_slot();

/// About how long the pool takes over so many equal tasks, as a multiple of the time of one.
double pool_turns(std::int64_t task_count);

/// How many equal tasks to make of work that is worth `most`: enough to even out the threads, and
/// few enough for each to be a long run of memory. Long work gets more: see Note [Cancellation].
std::int64_t pool_tasks(std::int64_t most);

using TaskFunction = void (*)(const void* context, std::int64_t task);
void run_on_pool(std::int64_t task_count, TaskFunction function, const void* context);

/// Calls `body(task)` for each task below `task_count`, and returns when all are done. The caller
/// runs them all if the pool is busy, so calls may nest and come from any thread. If tasks throw,
/// one of their exceptions reaches the caller, and other tasks may be skipped.
template <typename Body>
void parallel_for(std::int64_t task_count, const Body& body) {
  if (task_count == 1) {
    body(std::int64_t{0});
    return;
  }
  run_on_pool(
      task_count,
      [](const void* context, std::int64_t task) { (*static_cast<const Body*>(context))(task); },
      &body);
}

/// Calls `body(begin, end)` for ranges that cover [0, count), each of `grain` items or more. The
/// cuts depend on the size of the pool, so results must not depend on them.
template <typename Body>
void parallel_ranges(std::int64_t count, std::int64_t grain, const Body& body) {
  const std::int64_t tasks = count / 2 < grain ? 1 : pool_tasks(grain > 1 ? count / grain : count);
  if (tasks == 1) {
    if (count > 0) body(std::int64_t{0}, count);
    return;
  }
  const std::int64_t each = count / tasks;
  const std::int64_t longer = count % tasks;
  parallel_for(tasks, [&](std::int64_t task) {
    const std::int64_t begin = task * each + (task < longer ? task : longer);
    body(begin, begin + each + (task < longer ? 1 : 0));
  });
}

}  // namespace ferrule::detail
