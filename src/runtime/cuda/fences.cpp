#include "runtime/cuda/fences.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

namespace ferrule::detail::cuda {

namespace {

using Clock = std::chrono::steady_clock;

// Waking from a sleep takes about 60 microseconds, which is 3% of a wait this long.
constexpr std::chrono::milliseconds spin_time{2};
constexpr std::chrono::milliseconds longest_sleep{1};
constexpr std::size_t most_idle_events = 1024;

}  // namespace

class EventPool::EventFence final : public Fence {
 public:
  EventFence(std::shared_ptr<EventPool> pool, Timing timing)
      : pool_(std::move(pool)), event_(pool_->take(timing)), timing_(timing) {}
  EventFence(const EventFence&) = delete;
  EventFence& operator=(const EventFence&) = delete;
  ~EventFence() override { pool_->give_back(event_, timing_); }

  [[nodiscard]] CUevent event() const { return event_; }

  [[nodiscard]] bool passed() const override {
    if (passed_.load(std::memory_order_acquire)) return true;
    const ContextScope scope(pool_->context_);
    const CUresult result = api().cuEventQuery(event_);
    if (result == CUresult::NotReady) return false;
    check(result, "finish its work");
    passed_.store(true, std::memory_order_release);
    return true;
  }

  // It polls, because an event that can wake a thread is slower to record and to wait for. Sleeps
  // grow with the wait, so that they add about 1% to it.
  void wait() const override {
    const Clock::time_point start = Clock::now();
    while (!passed()) {
      const Clock::duration waited = Clock::now() - start;
      if (waited < spin_time) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, longest_sleep));
      }
    }
  }

  [[nodiscard]] double seconds_since(const Fence& earlier) const override {
    const ContextScope scope(pool_->context_);
    float milliseconds = 0;
    check(api().cuEventElapsedTime(&milliseconds, static_cast<const EventFence&>(earlier).event_,
                                   event_),
          "time its work");
    return 1e-3 * milliseconds;
  }

 private:
  std::shared_ptr<EventPool> pool_;
  CUevent event_;
  Timing timing_;
  mutable std::atomic<bool> passed_{false};
};

EventPool::~EventPool() {
  release_in(context_, [&] {
    for (const std::vector<CUevent>& events : idle_) {
      for (CUevent event : events) api().cuEventDestroy(event);
    }
  });
}

std::shared_ptr<Fence> EventPool::record(CUstream stream, Timing timing) {
  const ContextScope scope(context_);
  auto fence = std::make_shared<EventFence>(shared_from_this(), timing);
  check(api().cuEventRecord(fence->event(), stream), "record an event");
  return fence;
}

CUevent EventPool::take(Timing timing) {
  CUevent event = nullptr;
  const std::lock_guard lock(mutex_);
  std::vector<CUevent>& idle = idle_[static_cast<std::size_t>(timing)];
  if (idle.empty()) {
    idle.reserve(most_idle_events);  // So that `give_back` allocates nothing.
    check(api().cuEventCreate(&event, timing == Timing::On ? 0 : event_disable_timing),
          "make an event");
  } else {
    event = idle.back();
    idle.pop_back();
  }
  return event;
}

void EventPool::give_back(CUevent event, Timing timing) noexcept {
  if (is_forked_child()) return;  // The mutex may have been held when the parent forked.
  const std::lock_guard lock(mutex_);
  std::vector<CUevent>& idle = idle_[static_cast<std::size_t>(timing)];
  if (idle.size() < most_idle_events) {
    idle.push_back(event);
  } else {
    release_in(context_, [&] { api().cuEventDestroy(event); });
  }
}

}  // namespace ferrule::detail::cuda
