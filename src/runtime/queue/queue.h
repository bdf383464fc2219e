// A device's queue: command buffers start, and are seen to end, in the order of their commits.
//
// Note [Who runs a queue]
// Work starts on the committing thread when that holds nobody up: the caller has said that it will
// wait, or a GPU only enqueues it (on CUDA, a few launches). Otherwise a waiter or the queue's own
// *starter* thread starts it; long work on the CPU, always the starter. Ended work is collected by
// whoever waits or polls next; a *watcher* thread does so for GPU work that signals a timeline or
// holds buffers. Both threads are made on demand and leave when idle. They own the queue, so
// nothing ever joins them.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/cancellation.h"
#include "runtime/driver.h"
#include "runtime/memory/heap.h"
#include "runtime/profile/timing.h"
#include "runtime/queue/recording.h"

namespace ferrule::detail {

enum class Patience : std::uint8_t {
  Endless,
  /// Work may wait for a timeline that the waiting thread itself would signal later. Waits that the
  /// user did not ask for therefore give up when such work has not moved for a few seconds.
  Bounded,
  /// It gives up after `brief_patience`, unless a GPU is running the work.
  Brief,
};
inline constexpr std::chrono::milliseconds brief_patience{100};

class Submission {
 public:
  Submission(std::shared_ptr<Queue> queue, std::unique_ptr<Recording> recording)
      : queue_(std::move(queue)), recording_(std::move(recording)) {}

  /// These two do not ask the device.
  [[nodiscard]] bool is_done() const noexcept { return done_.load(std::memory_order_acquire); }
  [[nodiscard]] bool has_succeeded() const noexcept { return is_done() && !error_; }
  [[nodiscard]] bool poll();
  /// False if it gave up. Throws the work's error.
  bool wait(Patience patience = Patience::Endless);
  [[nodiscard]] const Queue& queue() const noexcept { return *queue_; }
  /// See Note [Cancellation].
  [[nodiscard]] bool is_long() const noexcept { return is_long_; }
  /// For long work whose results nobody will read. It does not wait.
  void cancel() noexcept { cancellation_.is_requested = true; }

 private:
  friend class Queue;

  const std::shared_ptr<Queue> queue_;
  Tick tick_ = 0;
  std::unique_ptr<Recording> recording_;
  std::shared_ptr<Fence> fence_;
  std::unique_ptr<LaunchTimes> times_;
  std::exception_ptr error_;  ///< Written under the queue's lock, and not after `done_`.
  std::atomic<bool> done_{false};
  const std::thread::id committer_ = std::this_thread::get_id();
  bool is_long_ = false;
  bool is_abandoned_ = false;
  Cancellation cancellation_;
};

class Queue : public std::enable_shared_from_this<Queue> {
 public:
  static std::shared_ptr<Queue> make(DeviceId device, std::shared_ptr<Driver> driver);
  /// Every queue that is alive.
  static std::vector<std::shared_ptr<Queue>> all();
  /// Waits, with bounded patience, for all that any queue has now.
  static void settle_all();

  /// Use `make`.
  Queue(DeviceId device, std::shared_ptr<Driver> driver)
      : device_(device), driver_(std::move(driver)) {}

  [[nodiscard]] DeviceId device() const noexcept { return device_; }
  [[nodiscard]] Driver& driver() const noexcept { return *driver_; }

  std::unique_ptr<Recording> new_recording();
  std::shared_ptr<Submission> commit(std::unique_ptr<Recording> recording, Commit mode);

  [[nodiscard]] Tick committed() const noexcept { return committed_.load(); }
  /// The last tick that was collected.
  [[nodiscard]] Tick completed() const noexcept { return completed_.load(); }
  /// Lets go of the work that has ended. Does not block.
  void collect();
  /// False if it gave up. Abandoned work that holds it up is cancelled, unless `wanted` needs that.
  bool wait_through(Tick tick, Patience patience = Patience::Endless,
                    const Submission* wanted = nullptr);
  /// The calling thread no longer waits for what it has committed. See Note [Interruption].
  void abandon();
  /// Cancels the long work that does not end within a few seconds.
  void cancel_long_work();
  std::size_t in_flight();
  void wait_for_capacity(std::size_t count);
  /// Throws the oldest failure since the last call, unless a waiter has been given it.
  void report_unseen_error();
  void mark_seen(const std::exception_ptr& error);

  /// Waits until no work is half started or half collected, and keeps it so until it is resumed.
  void hold_for_fork();
  /// In the child, before it is resumed.
  void forget_threads();
  void resume_after_fork() { mutex_.unlock(); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  [[nodiscard]] bool is_host() const noexcept { return device_.type == DeviceType::Cpu; }
  [[nodiscard]] bool can_start_without_waiting() const;
  [[nodiscard]] bool can_start_on_caller() const;
  void cancel_abandoned(const Submission* wanted);
  void start_next(Lock& lock);
  void await_conditions(const Recording& recording);
  /// Gives a fence only if the driver has deferred the work.
  std::shared_ptr<Fence> run(Submission& work);
  void collect(Lock& lock);
  void finish(Lock& lock, Submission& work, std::exception_ptr device_error);
  void let_go(Recording& recording);

  void wake_starter();
  void wake_watcher(Tick tick);

  const DeviceId device_;
  const std::shared_ptr<Driver> driver_;
  std::atomic<Tick> committed_{0};
  std::atomic<Tick> completed_{0};

  std::mutex mutex_;
  std::condition_variable progress_;  ///< For waiters.
  std::condition_variable chores_;    ///< For the queue's own threads.
  std::deque<std::shared_ptr<Submission>> waiting_;
  std::deque<std::shared_ptr<Submission>> started_;
  bool starting_ = false;    ///< A thread is starting the front of `waiting_`.
  bool stalled_ = false;     ///< And is blocked on what that waits for.
  bool collecting_ = false;  ///< A thread is finishing the front of `started_`.
  std::chrono::steady_clock::time_point long_since_;  ///< When long work last started.
  bool has_starter_ = false;
  bool has_watcher_ = false;
  Tick watched_ = 0;
  std::exception_ptr unseen_error_;
  std::vector<std::unique_ptr<Recording>> spare_recordings_;
  double timed_until_ = 0;  ///< Guarded by `collecting_`.
};

}  // namespace ferrule::detail
