// A counter that orders work across queues and the host.
#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>

namespace ferrule {

/// Starts at 0 and only rises. Cheap to copy; copies are the same timeline.
class Timeline {
 public:
  Timeline();

  [[nodiscard]] std::uint64_t value() const;

  /// Raises the counter to `value`; a smaller value is ignored.
  void signal(std::uint64_t value) const;
  /// Raises it too, but waits for the values that this call reaches throw `error`.
  void fail(std::uint64_t value, std::exception_ptr error) const;

  /// Blocks until the counter is at least `value`. Throws if the work that got it there failed.
  void wait(std::uint64_t value) const;
  /// The same, but gives up after `timeout` and returns false.
  [[nodiscard]] bool wait_for(std::uint64_t value, std::chrono::nanoseconds timeout) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace ferrule
