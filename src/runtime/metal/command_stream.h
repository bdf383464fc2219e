// One MTLCommandQueue, made to run its work in order.
//
// Note [Order on Metal]
// Buffers are untracked, so Metal orders nothing by itself. Within an encoder, dispatches run side
// by side, and a barrier goes in only where one needs what another touches. Each encoder waits for
// the stream's fence and then updates it, which orders encoders and command buffers. Command
// buffers retain nothing: the runtime keeps buffers and pipelines until their work has ended.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "runtime/metal/completion.h"
#include "runtime/metal/residency.h"
#include "runtime/queue/hazards.h"

namespace ferrule::detail::metal {

/// One thread uses it at a time.
class CommandStream {
 public:
  /// Throws BackendError or OutOfMemory.
  explicit CommandStream(const ResidencySets& residency);
  CommandStream(const CommandStream&) = delete;
  CommandStream& operator=(const CommandStream&) = delete;
  /// Waits for its work.
  ~CommandStream();

  // The caller of these three has a Pool.
  void dispatch(Id pipeline, Size3 grid, Size3 group, std::span<const BoundArg> args);
  void signal_event(Id event, std::uint64_t value);
  void wait_for_event(Id event, std::uint64_t value);

  /// Commits what is encoded. An untimed fence reports the errors since the one before it. Of a
  /// pair of timed ones, the first is the start of the work between them and the second its end.
  std::shared_ptr<Fence> fence(Timing timing);
  /// Commits what is encoded and waits for it. Throws the errors since the last untimed fence.
  void finish();

  /// Safe from any thread. It changes after a failure.
  [[nodiscard]] Id queue() const noexcept { return current_queue_; }

 private:
  void open_queue();
  void replace_queue_after_failure();
  Id open_command_buffer();
  Id open_encoder();
  void bind(Id encoder, const BoundArg& arg, std::size_t slot) const;
  void end_encoder();
  void commit();

  const ResidencySets& residency_;
  const std::size_t most_dispatches_;
  const Object placeholder_;  ///< Every slot needs a buffer, even one that is given no bytes.

  Object queue_;
  std::atomic<Id> current_queue_{nullptr};
  std::size_t attached_sets_ = 0;
  Object fence_;
  bool fence_was_updated_ = false;

  Object command_buffer_;
  Object encoder_;
  Hazards hazards_;
  std::size_t dispatches_ = 0;

  std::shared_ptr<Completion> next_ = std::make_shared<Completion>();  ///< Of the next commit.
  std::deque<CompletionPointer> running_;      ///< Not yet seen to have succeeded.
  std::vector<CompletionPointer> unreported_;  ///< Since the last untimed fence.
  CompletionPointer timed_;                    ///< Between a pair of timed fences, the first.
};

}  // namespace ferrule::detail::metal
