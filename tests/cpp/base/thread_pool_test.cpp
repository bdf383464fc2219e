#include "base/thread_pool.h"

#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>
#include <vector>

namespace ferrule::detail {
namespace {

bool runs_each_task_once(std::int64_t count) {
  std::vector<int> runs(count);
  parallel_for(count, [&](std::int64_t task) { ++runs[task]; });
  return std::count(runs.begin(), runs.end(), 1) == count;
}

/// Each task waits for all the others, so this ends only if every thread of the pool takes one.
bool all_threads_meet() {
  std::atomic<int> arrived = 0;
  std::vector<int> slots(pool_size());
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  parallel_for(pool_size(), [&](std::int64_t /*task*/) {
    ++slots[pool_slot()];
    ++arrived;
    while (arrived < pool_size() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::yield();
    }
  });
  return std::count(slots.begin(), slots.end(), 1) == pool_size();
}

TEST_CASE("the pool runs each task once") {
  for (int round = 0; round < 2000; ++round) REQUIRE(runs_each_task_once(round % 37));
}

TEST_CASE("the pool's ranges cover the count and keep to the grain") {
  for (const std::int64_t count : {0, 1, 7, 100, 1001, 65537}) {
    for (const std::int64_t grain : {0, 1, 3, 64, 100000}) {
      std::vector<int> runs(count);
      std::atomic<bool> too_short = false;
      parallel_ranges(count, grain, [&](std::int64_t begin, std::int64_t end) {
        if (end - begin < std::min(grain, count)) too_short = true;
        for (std::int64_t i = begin; i < end; ++i) ++runs[i];
      });
      CHECK(std::count(runs.begin(), runs.end(), 1) == count);
      CHECK_FALSE(too_short);
    }
  }
}

TEST_CASE("sleeping workers wake, and each has its own slot") {
  CHECK(all_threads_meet());
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  CHECK(all_threads_meet());
}

TEST_CASE("every thread joins a job that follows another at once") {
  for (int round = 0; round < 300; ++round) {
    REQUIRE(runs_each_task_once(2 + round % (2 * pool_size())));
    REQUIRE(all_threads_meet());
  }
}

TEST_CASE("the pool takes nested jobs from several threads") {
  std::atomic<int> wrong = 0;
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (int round = 0; round < 200; ++round) {
        parallel_for(5, [&](std::int64_t task) { wrong += runs_each_task_once(task + 2) ? 0 : 1; });
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == 0);
}

TEST_CASE("a task's exception reaches the caller, and the pool goes on") {
  const auto fail = [](std::int64_t task) {
    if (task % 3 == 2) throw std::runtime_error("no room");
  };
  CHECK_THROWS_WITH(parallel_for(50, fail), "no room");
  CHECK(runs_each_task_once(50));
}

#ifndef __SANITIZE_THREAD__  // The sanitizer cannot follow threads that start after a fork.
TEST_CASE("the child of a fork gets workers of its own") {
  REQUIRE(all_threads_meet());
  const pid_t child = fork();
  if (child == 0) _exit(all_threads_meet() && runs_each_task_once(100) ? 0 : 1);
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
}
#endif

}  // namespace
}  // namespace ferrule::detail
