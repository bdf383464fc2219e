#include "base/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/cancellation.h"
#include "base/sizes.h"
#include "base/system.h"

namespace ferrule::detail {
namespace {

/// Waking a sleeper takes 5 to 50 microseconds, so a wait that is likely to be short is spun. A
/// worker spins twice after a job, which covers the host's work between two steps of a model.
constexpr std::chrono::microseconds spin_time{500};
constexpr int pauses_in_turn = 128;
/// Apple's cores have lines of 128 bytes, and Intel's fetch lines in pairs.
constexpr std::size_t apart_bytes = 128;

thread_local int this_slot = 0;

void pause_processor() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

/// Whether `ready` came true within the spin time. It gives way to any thread that wants the core.
template <typename Predicate>
bool spin_until(const Predicate& ready) {
  const auto spin_briefly = [&] {
    for (int i = 0; i < pauses_in_turn; ++i) {
      if (ready()) return true;
      pause_processor();
    }
    return false;
  };
  if (spin_briefly()) return true;
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  while (std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
    if (spin_briefly()) return true;
  }
  return false;
}

/// Where threads wait for a condition on sequentially consistent atomics. Waking nobody is free.
class alignas(apart_bytes) WaitingRoom {
 public:
  template <typename Predicate>
  void sleep_unless(const Predicate& ready) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    // One wake-up is enough even if the work has gone by then: more is likely to follow.
    if (!ready()) wake_.wait(lock);
    --sleepers_;
  }

  void wake(std::int64_t wanted) {
    const int sleepers = sleepers_;
    if (sleepers == 0) return;
    { const std::lock_guard lock(mutex_); }
    if (wanted >= sleepers) return wake_.notify_all();
    for (; wanted > 0; --wanted) wake_.notify_one();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

/// One thread's tasks, and all that it needs to start on them. A line that every thread updated
/// would pass from core to core, at a tenth of a microsecond each time.
struct alignas(apart_bytes) Share {
  std::atomic<std::int64_t> unclaimed{0};
  std::int64_t end = 0;
  TaskFunction function = nullptr;
  const void* context = nullptr;
  Cancellation* cancellation = nullptr;
};

/// Never destroyed, and its workers are never joined, so that nothing can hang at exit.
class Pool {
 public:
  /// False if another job has the pool.
  bool try_run(std::int64_t task_count, TaskFunction function, const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    if (!std::exchange(started_, true)) start_workers();
    unfinished_.store(task_count, std::memory_order_relaxed);
    const std::int64_t threads = std::min<std::int64_t>(task_count, pool_size());
    Cancellation* const cancellation = current_cancellation();
    for (std::int64_t slot = 0, first = 0; slot < threads; ++slot) {
      Share& share = shares_[slot];
      share.function = function;
      share.context = context;
      share.cancellation = cancellation;
      share.end = task_count * (slot + 1) / threads;
      share.unclaimed.store(share.end - std::exchange(first, share.end), std::memory_order_release);
    }
    ++jobs_;  // It also keeps the count of sleepers from being read before those stores.
    workers_.wake(threads - 1);

    take_tasks();
    const auto has_ended = [this] { return unfinished_ == 0; };
    while (!spin_until(has_ended)) caller_.sleep_unless(has_ended);

    const std::exception_ptr error = std::exchange(error_, nullptr);
    failed_.store(false, std::memory_order_relaxed);
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
    cancellation_point();  // Tasks may have been skipped.
    return true;
  }

 private:
  void start_workers() noexcept {
    // Signals belong to the program's own threads. A new thread inherits its maker's mask.
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    try {
      for (int slot = 1; slot < pool_size(); ++slot) std::thread(&Pool::work, this, slot).detach();
    } catch (const std::exception&) {
      // The system allows no more threads. Jobs need none but their caller.
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
  }

  [[noreturn]] void work(int slot) {
    this_slot = slot;
#ifdef __linux__
    pthread_setname_np(pthread_self(), "ferrule-pool");
#endif
    const auto is_left = [](const Share& share) { return share.unclaimed > 0; };
    const auto is_any_left = [&] { return std::any_of(shares_.begin(), shares_.end(), is_left); };
    // A thread that was still looking over the last job may have taken this one's share, and left
    // its own.
    unsigned polls = 0;
    const auto has_work = [&] {
      return ++polls % pauses_in_turn == 0 ? is_any_left() : is_left(shares_[slot]);
    };
    for (std::uint64_t jobs_seen = 0;;) {
      if (!spin_until(has_work)) {
        // While jobs too small for it come, a larger one is likely to follow.
        const std::uint64_t jobs = jobs_.load(std::memory_order_relaxed);
        if (std::exchange(jobs_seen, jobs) != jobs) continue;
        workers_.sleep_unless(is_any_left);
      }
      take_tasks();
    }
  }

  /// Each thread starts with its own share, so that in the next job over the same arrays, its part
  /// is still in its cache.
  void take_tasks() noexcept {
    take_from(shares_[this_slot]);
    for (int slot = this_slot + 1; slot < pool_size(); ++slot) take_from(shares_[slot]);
    for (int slot = 0; slot < this_slot; ++slot) take_from(shares_[slot]);
  }

  /// A claim that succeeds keeps its job from ending, so the share's fields can be read after it.
  /// One that comes late takes the count below zero, which the next job overwrites.
  void take_from(Share& share) noexcept {
    std::int64_t finished = 0;
    for (; share.unclaimed.load(std::memory_order_relaxed) > 0; ++finished) {
      const std::int64_t left = share.unclaimed.fetch_sub(1);
      if (left <= 0) break;
      if (finished == 0) current_cancellation() = share.cancellation;
      if (share.cancellation != nullptr && share.cancellation->is_requested) continue;
      try {
        share.function(share.context, share.end - left);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
    }
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished) caller_.wake(1);
  }

  std::vector<Share> shares_ = std::vector<Share>(pool_size());

  alignas(apart_bytes) std::atomic<std::int64_t> unfinished_{0};

  alignas(apart_bytes) std::atomic<bool> busy_{false};
  std::atomic<std::uint64_t> jobs_{0};
  bool started_ = false;
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;

  WaitingRoom workers_;
  WaitingRoom caller_;
};

std::atomic<Pool*> current_pool{nullptr};

/// The child of a fork has none of the workers, so it abandons the pool and makes its own.
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool& pool() {
  Pool* existing = current_pool.load(std::memory_order_acquire);
  if (existing != nullptr) return *existing;
  auto made = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, made.get()) ? *made.release() : *existing;
}

}  // namespace

int pool_size() {
  static const int size = thread_count();
  return size;
}

int pool_slot() { return this_slot; }

std::int64_t pool_tasks(std::int64_t most) {
  const std::int64_t threads = pool_size();
  if (most <= threads) return std::max<std::int64_t>(most, 1);
  const Cancellation* cancellation = current_cancellation();
  const std::int64_t wanted = std::max(16 * threads, cancellation ? cancellation->tasks : 1);
  return std::min(most, wanted) / threads * threads;
}

double pool_turns(std::int64_t task_count) {
  // The thread that starts last or runs slowest holds the others up, for about this much of a task.
  static const double straggling = 0.3 * std::log2(pool_size());
  return static_cast<double>(ceil_div(task_count, pool_size())) + straggling;
}

void run_on_pool(std::int64_t task_count, TaskFunction function, const void* context) {
  if (task_count > 1 && pool_size() > 1 && pool().try_run(task_count, function, context)) return;
  for (std::int64_t task = 0; task < task_count; ++task) {
    cancellation_point();
    function(context, task);
  }
}

}  // namespace ferrule::detail
