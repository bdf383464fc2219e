#include "base/thread_pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/sizes.h"
#include "base/system.h"

namespace ferrule::detail {
namespace {

/// Waking a sleeper takes 5 to 50 microseconds, so a wait that is likely to be short is spun.
constexpr std::chrono::microseconds spin_time{200};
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
    for (int i = 0; i < 128; ++i) {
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
  void wait(const Predicate& ready) {
    if (spin_until(ready)) return;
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

/// Never destroyed, and its workers are never joined, so that nothing can hang at exit.
class Pool {
 public:
  /// False if another job has the pool.
  bool try_run(std::int64_t task_count, TaskFunction function, const void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    if (!std::exchange(started_, true)) start_workers();
    function_ = function;
    context_ = context;
    task_count_ = task_count;
    if (task_count >= pool_size()) {
      for (int slot = 0; slot < pool_size(); ++slot)
        shares_[slot].next.store(share_start(slot), std::memory_order_relaxed);
    }
    unfinished_.store(task_count, std::memory_order_relaxed);
    unclaimed_ = task_count;
    workers_.wake(task_count - 1);

    take_tasks();
    while (unfinished_ != 0) caller_.wait([this] { return unfinished_ == 0; });

    const std::exception_ptr error = std::exchange(error_, nullptr);
    failed_.store(false, std::memory_order_relaxed);
    busy_.store(false, std::memory_order_release);
    if (error) std::rethrow_exception(error);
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
    for (;;) {
      workers_.wait([this] { return unclaimed_ > 0; });
      take_tasks();
    }
  }

  [[nodiscard]] std::int64_t share_start(int slot) const {
    return task_count_ * slot / pool_size();
  }

  /// For a thread that has a claim, and so will find one. Each starts with a share of its own, so
  /// that in the next job over the same arrays, its part is still in its cache.
  std::int64_t next_task(int& share) {
    for (;; share = (share + 1) % pool_size()) {
      const std::int64_t task = shares_[share].next.fetch_add(1, std::memory_order_relaxed);
      if (task < share_start(share + 1)) return task;
    }
  }

  /// A claim that succeeds keeps its job from ending, so the job's fields can be read after it.
  /// One that comes late takes the count below zero, which the next job overwrites.
  void take_tasks() noexcept {
    std::int64_t finished = 0;
    int share = this_slot;
    for (std::int64_t left = 0; (left = unclaimed_.fetch_sub(1)) > 0; ++finished) {
      try {
        function_(context_, task_count_ < pool_size() ? task_count_ - left : next_task(share));
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
    }
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished) caller_.wake(1);
  }

  struct alignas(apart_bytes) Share {
    std::atomic<std::int64_t> next{0};
  };
  std::vector<Share> shares_ = std::vector<Share>(pool_size());

  alignas(apart_bytes) std::atomic<std::int64_t> unclaimed_{0};
  TaskFunction function_ = nullptr;
  const void* context_ = nullptr;
  std::int64_t task_count_ = 0;

  alignas(apart_bytes) std::atomic<std::int64_t> unfinished_{0};

  alignas(apart_bytes) std::atomic<bool> busy_{false};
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

double pool_turns(std::int64_t task_count) {
  // A thread that starts late or runs slowly holds the others up, for about this much of a task.
  const double straggling = pool_size() > 1 ? 0.3 : 0;
  return static_cast<double>(ceil_div(task_count, pool_size())) + straggling;
}

void run_on_pool(std::int64_t task_count, TaskFunction function, const void* context) {
  if (task_count > 1 && pool_size() > 1 && pool().try_run(task_count, function, context)) return;
  for (std::int64_t task = 0; task < task_count; ++task) function(context, task);
}

}  // namespace ferrule::detail
