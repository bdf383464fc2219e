// Learning that Metal's command buffers have ended, and how.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/driver.h"
#include "runtime/metal/objc.h"

namespace ferrule::detail::metal {

/// The outcome of one command buffer. Its fields may be read once it has ended.
class Completion {
 public:
  /// Before the command buffer is committed.
  static void attach(const std::shared_ptr<Completion>& completion, Id command_buffer);

  [[nodiscard]] bool has_ended() const noexcept { return ended_.load(std::memory_order_acquire); }
  void wait() const;

  std::string failure;  ///< Empty if it succeeded.
  double start_seconds = 0;
  double end_seconds = 0;

 private:
  void end(Id command_buffer);

  std::atomic<bool> ended_{false};
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
};

using CompletionPointer = std::shared_ptr<const Completion>;

/// A moment on the GPU's clock.
struct Moment {
  enum class Edge : std::uint8_t { Start, End };

  CompletionPointer of;
  Edge edge = Edge::End;
};

/// Passes when `last`, if there is one, and all of `own` have ended. It reports the errors of
/// `own`.
std::shared_ptr<Fence> make_fence(CompletionPointer last, std::vector<CompletionPointer> own,
                                  Moment moment);

}  // namespace ferrule::detail::metal
