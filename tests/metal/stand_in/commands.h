// Queues, command buffers and what they record.
//
// A queue runs its work in order, on a thread of its own. It also works out which of that work
// Metal would have been free to overlap, and two such parts must not touch the same byte.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <variant>
#include <vector>

#include "device.h"
#include "footprint.h"
#include "libraries.h"
#include "memory.h"

namespace stand_in {

/// A buffer and an offset, or else inline bytes.
struct Argument {
  Id buffer = nullptr;
  UInteger offset = 0;
  std::string bytes = {};
};

/// It retains nothing.
struct Dispatch {
  Id pipeline;
  std::vector<Argument> arguments;  ///< One for each of the pipeline's bindings.
  Size grid;
  Size group;
  bool follows_barrier;
};

/// The work of one encoder.
struct Pass {
  std::vector<Dispatch> dispatches;
  std::vector<Id> awaited_fences;
  std::vector<Id> updated_fences;
  /// The passes that were unfinished at its commit, and that no fence puts before it.
  std::vector<std::shared_ptr<const Pass>> rivals;
  std::uint64_t number = 0;
  Footprint footprint;
};

struct Fence : Body {
  static constexpr auto class_name = "MTLFence";

  bool was_updated = false;
  std::set<std::uint64_t> passes;  ///< Those that waiting for it waits for.
};

struct Event : Body {
  static constexpr auto class_name = "MTLSharedEvent";

  void signal(UInteger reached);
  bool wait(UInteger wanted, UInteger milliseconds);

  std::mutex mutex;
  std::condition_variable changed;
  UInteger value = 0;
};

struct EventStep {
  Id event;
  UInteger value;
  bool waits;
};

struct Queue;

struct CommandBuffer : Body {
  static constexpr auto class_name = "MTLCommandBuffer";
  enum Status : UInteger { NotEnqueued = 0, Committed = 2, Completed = 4, Failed = 5 };

  explicit CommandBuffer(Queue& owner);
  ~CommandBuffer() override;

  Queue& queue;
  const long capture;  ///< Which capture was running when it was made.
  std::vector<std::variant<std::shared_ptr<Pass>, EventStep>> steps;
  std::vector<std::vector<void*>> handlers;  ///< Copies of their blocks.
  bool has_open_encoder = false;
  std::atomic<UInteger> status = NotEnqueued;
  Integer error_code = 0;
  double start_seconds = 0;
  double end_seconds = 0;
};

struct Queue : Body {
  static constexpr auto class_name = "MTLCommandQueue";

  Queue();
  ~Queue() override;

  /// Blocks while 64 command buffers are unfinished.
  void admit();
  void forget();
  void commit(CommandBuffer& commands);

  std::vector<std::shared_ptr<ResidencySet>> residency_sets;

 private:
  void order(const std::shared_ptr<Pass>& pass);
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Id> committed_;
  std::deque<std::shared_ptr<const Pass>> unfinished_;
  int admitted_ = 0;
  bool is_closing_ = false;
  std::thread thread_;
};

/// The number of the capture that is running, or 0.
long current_capture();
void note_for_capture(const CommandBuffer& commands);

}  // namespace stand_in
