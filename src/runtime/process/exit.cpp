#include "runtime/process/exit.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>

#include "runtime/profile/profile.h"
#include "runtime/queue/queue.h"

namespace ferrule::detail {
namespace {

/// The process that has yet to finish its work. A child of fork has not the threads to.
std::atomic<pid_t> unfinished{0};

void finish_work() {
  if (unfinished.exchange(0) != getpid()) return;
  try {
    for (const std::shared_ptr<Queue>& queue : Queue::all()) queue->cancel_long_work();
    Queue::settle_all();
    print_profile_if_asked();
    stop_capture();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "ferrule: %s\n", error.what());
  }
}

}  // namespace

void finish_work_at_exit() {
  unfinished = getpid();
  std::atexit(finish_work);
}

}  // namespace ferrule::detail
