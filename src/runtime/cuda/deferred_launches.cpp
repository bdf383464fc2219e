#include "runtime/cuda/deferred_launches.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>

namespace ferrule::detail::cuda {
namespace {

bool only_enqueue(std::span<const Launch> launches) {
  return std::ranges::all_of(
      launches, [](const Launch& launch) { return launch.kernel->traits().only_enqueues; });
}

}  // namespace

class DeferredLaunches::Promise final : public Fence {
 public:
  explicit Promise(DeferredLaunches& owner) : owner_(owner) {}

  [[nodiscard]] bool passed() const override {
    if (!has_started.load(std::memory_order_acquire) || (fence && !fence->passed())) return false;
    if (error) std::rethrow_exception(error);
    return true;
  }
  void wait() const override {
    if (!has_started.load(std::memory_order_acquire)) owner_.start();
    if (fence) fence->wait();
  }
  [[nodiscard]] double seconds_since(const Fence& /*earlier*/) const override { return 0; }

  // The first two are set before the last.
  std::shared_ptr<Fence> fence;
  std::exception_ptr error;
  std::atomic<bool> has_started{false};

 private:
  DeferredLaunches& owner_;
};

std::shared_ptr<Fence> DeferredLaunches::add(std::span<const Launch> launches) {
  if (!only_enqueue(launches)) return nullptr;
  const std::lock_guard lock(mutex_);
  if (!promise_) promise_ = std::make_shared<Promise>(*this);
  launches_.insert(launches_.end(), launches.begin(), launches.end());
  return promise_;
}

bool DeferredLaunches::start(std::span<const Launch> next) {
  const std::lock_guard lock(mutex_);
  if (!promise_) return false;
  const bool joins = !next.empty() && only_enqueue(next);
  if (joins) launches_.insert(launches_.end(), next.begin(), next.end());
  const std::shared_ptr<Promise> promise = std::exchange(promise_, nullptr);
  const auto attempt = [&](const auto& action) {
    try {
      const ContextScope scope(context_);
      action();
    } catch (...) {
      if (!promise->error) promise->error = std::current_exception();
    }
  };
  attempt([&] { replayer_.run(launches_); });
  attempt([&] { promise->fence = events_.record(stream_, Timing::Off); });
  launches_.clear();
  promise->has_started.store(true, std::memory_order_release);
  if (joins && promise->error) std::rethrow_exception(promise->error);
  return joins;
}

}  // namespace ferrule::detail::cuda
