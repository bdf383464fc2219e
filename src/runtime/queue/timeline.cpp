#include "ferrule/timeline.h"

#include <condition_variable>
#include <deque>
#include <mutex>

namespace ferrule {

struct Timeline::State {
  /// The values in (after, through] were reached by work that failed.
  struct Failure {
    std::uint64_t after;
    std::uint64_t through;
    std::exception_ptr error;
  };

  void throw_if_failed(std::uint64_t wanted) const {
    for (const Failure& failure : failures) {
      if (wanted > failure.after && wanted <= failure.through)
        std::rethrow_exception(failure.error);
    }
  }

  std::mutex mutex;
  std::condition_variable raised;
  std::uint64_t value = 0;
  std::deque<Failure> failures;
};

Timeline::Timeline() : state_(std::make_shared<State>()) {}

std::uint64_t Timeline::value() const {
  const std::lock_guard lock(state_->mutex);
  return state_->value;
}

void Timeline::signal(std::uint64_t value) const { fail(value, nullptr); }

void Timeline::fail(std::uint64_t value, std::exception_ptr error) const {
  const std::lock_guard lock(state_->mutex);
  if (value <= state_->value) return;
  std::deque<State::Failure>& failures = state_->failures;
  if (error && !failures.empty() && failures.back().through == state_->value) {
    failures.back().through = value;  // Of a run of failures, the first is the cause.
  } else if (error) {
    failures.push_back({state_->value, value, std::move(error)});
  }
  state_->value = value;
  state_->raised.notify_all();
}

void Timeline::wait(std::uint64_t value) const {
  std::unique_lock lock(state_->mutex);
  state_->raised.wait(lock, [&] { return state_->value >= value; });
  state_->throw_if_failed(value);
}

bool Timeline::wait_for(std::uint64_t value, std::chrono::nanoseconds timeout) const {
  // The deadline of a longer wait would overflow the clock.
  constexpr std::chrono::nanoseconds century = std::chrono::years(100);
  std::unique_lock lock(state_->mutex);
  const auto reached = [&] { return state_->value >= value; };
  if (!state_->raised.wait_for(lock, std::min(timeout, century), reached)) return false;
  state_->throw_if_failed(value);
  return true;
}

}  // namespace ferrule
