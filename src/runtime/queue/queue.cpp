#include "runtime/queue/queue.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <unordered_set>

#include "base/counters.h"
#include "base/thread_pool.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"
#include "runtime/memory/allocation.h"
#include "runtime/process/faults.h"

namespace ferrule::detail {
namespace {

constexpr std::chrono::seconds idle_thread_lifetime{2};
constexpr std::chrono::milliseconds starter_spin{3};
constexpr std::chrono::seconds bounded_patience{3};
/// Work that ends within this is never cancelled, so an interrupted program can still save its
/// state.
constexpr std::chrono::seconds grace_period{2};
constexpr std::size_t most_spare_recordings = 160;
/// On an H100, this many launches take longer than waking a thread does.
constexpr std::size_t fewest_handed_over = 8;

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Queue>> queues;
};

Registry& registry() {
  static auto* const instance = new Registry;  // Threads may outlive static destructors.
  return *instance;
}

/// Leaves the core to any other thread, for about a microsecond.
void relax() {
#if defined(__x86_64__)
  for (int i = 0; i < 32; ++i) __builtin_ia32_pause();
#endif
  std::this_thread::yield();
}

/// A GPU's starter stays awake between a decoder's steps. That spares each commit a system call,
/// and the system might wake it on the committer's own core, which would then stand still.
template <typename Condition>
void spin_until(std::unique_lock<std::mutex>& lock, const std::atomic<Tick>& committed,
                const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + starter_spin;
  const auto is_late = [&] { return std::chrono::steady_clock::now() > deadline; };
  while (!condition() && !is_late()) {
    const Tick seen = committed;
    lock.unlock();
    while ((committed == seen || !lock.try_lock()) && !is_late()) relax();
    if (!lock) lock.lock();
  }
}

bool is_on_queue(const Buffer& buffer, const Queue& queue) {
  return buffer.allocation()->device->queue.get() == &queue;
}

/// Null unless the work has read a mapped file that has changed meanwhile.
std::exception_ptr error_of_files(const Recording& recording) {
  try {
    for (const Buffer& buffer : recording.held_until_done) check_mapping(buffer);
  } catch (const Error&) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace

bool Submission::poll() {
  if (!is_done()) queue_->collect();
  return is_done();
}

bool Submission::wait(Patience patience) {
  if (!is_done() && !queue_->wait_through(tick_, patience, this)) return false;
  if (!error_) return true;
  queue_->mark_seen(error_);
  std::rethrow_exception(error_);
}

std::shared_ptr<Queue> Queue::make(DeviceId device, std::shared_ptr<Driver> driver) {
  auto queue = std::make_shared<Queue>(device, std::move(driver));
  const std::lock_guard lock(registry().mutex);
  std::erase_if(registry().queues, [](const std::weak_ptr<Queue>& old) { return old.expired(); });
  registry().queues.push_back(queue);
  return queue;
}

std::vector<std::shared_ptr<Queue>> Queue::all() {
  std::vector<std::shared_ptr<Queue>> alive;
  const std::lock_guard lock(registry().mutex);
  for (const std::weak_ptr<Queue>& entry : registry().queues) {
    if (std::shared_ptr<Queue> queue = entry.lock()) alive.push_back(std::move(queue));
  }
  return alive;
}

void Queue::settle_all() {
  for (const std::shared_ptr<Queue>& queue : all()) {
    queue->wait_through(queue->committed(), Patience::Bounded);
  }
}

std::unique_ptr<Recording> Queue::new_recording() {
  const Lock lock(mutex_);
  if (spare_recordings_.empty()) return std::make_unique<Recording>();
  std::unique_ptr<Recording> recording = std::move(spare_recordings_.back());
  spare_recordings_.pop_back();
  return recording;
}

std::shared_ptr<Submission> Queue::commit(std::unique_ptr<Recording> recording, Commit mode) {
  for (const Buffer& buffer : recording->held_until_done) {
    if (is_on_queue(buffer, *this)) buffer.allocation()->references += Allocation::one_use;
  }
  // Declared before the lock: freeing a buffer takes the allocator's.
  const std::vector<Buffer> ordered = std::exchange(recording->held_until_commit, {});
  recording->held_until_commit.reserve(ordered.size());
  const bool must_free = !recording->held_until_done.empty() && mode != Commit::WillWait;
  const bool must_tell = !recording->signals.empty() || !recording->handlers.empty();
  const bool needs_watcher = !is_host() && (must_free || must_tell);
  const bool is_slow_to_start = is_host() || (driver_->info().backend == Backend::Cuda &&
                                              recording->launches.size() >= fewest_handed_over);
  auto work = std::make_shared<Submission>(shared_from_this(), std::move(recording));
  work->is_long_ = driver_->takes_long(work->recording_->launches) ||
                   std::ranges::any_of(work->recording_->launches, [](const Launch& launch) {
                     return launch.kernel->traits().is_long;
                   });

  Lock lock(mutex_);
  work->tick_ = ++committed_;
  for (const Buffer& buffer : ordered) {
    buffer.allocation()->last_use.store(work->tick_, std::memory_order_relaxed);
  }
  waiting_.push_back(work);
  const bool may_start_here =
      waiting_.size() == 1 && (!is_slow_to_start || mode == Commit::WillWait);
  if (may_start_here && can_start_on_caller()) {
    start_next(lock);
  } else {
    wake_starter();
  }
  if (needs_watcher) wake_watcher(work->tick_);
  return work;
}

bool Queue::can_start_without_waiting() const {
  if (starting_ || waiting_.empty()) return false;
  const Recording& next = *waiting_.front()->recording_;
  return std::all_of(next.timeline_waits.begin(), next.timeline_waits.end(),
                     [](const TimelinePoint& p) { return p.timeline.value() >= p.value; }) &&
         std::all_of(next.work_waits.begin(), next.work_waits.end(), [&](const auto& earlier) {
           return earlier->queue_.get() == this || earlier->is_done();
         });
}

bool Queue::can_start_on_caller() const {
  return can_start_without_waiting() && !waiting_.front()->is_long_;
}

void Queue::start_next(Lock& lock) {
  const std::shared_ptr<Submission> work = waiting_.front();
  const bool must_wait = !can_start_without_waiting();
  starting_ = true;
  stalled_ = must_wait;
  if (stalled_) progress_.notify_all();
  if (work->is_long_) long_since_ = std::chrono::steady_clock::now();
  std::exception_ptr error;
  std::shared_ptr<Fence> fence;
  for (const std::shared_ptr<Submission>& earlier : work->recording_->work_waits) {
    if (!error && earlier->queue_.get() == this) error = earlier->error_;
  }
  lock.unlock();
  Cancellation* const outer =
      std::exchange(current_cancellation(), work->is_long_ ? &work->cancellation_ : nullptr);
  try {
    if (!error) await_conditions(*work->recording_);
    if (must_wait) {
      const Lock relock(mutex_);
      stalled_ = false;
    }
    if (!error) fence = run(*work);
  } catch (...) {
    error = std::current_exception();
  }
  current_cancellation() = outer;
  try {
    // Also after a failure, as some of the launches may have been enqueued.
    if (!is_host() && !fence) fence = driver_->fence(Timing::Off);
  } catch (...) {
    if (!error) error = std::current_exception();
  }

  lock.lock();
  work->error_ = std::move(error);
  work->fence_ = std::move(fence);
  started_.push_back(work);
  waiting_.pop_front();
  starting_ = stalled_ = false;
  if (!waiting_.empty()) wake_starter();
  progress_.notify_all();
  if (is_host()) collect(lock);
}

void Queue::await_conditions(const Recording& recording) {
  for (const TimelinePoint& point : recording.timeline_waits) point.timeline.wait(point.value);
  for (const std::shared_ptr<Submission>& earlier : recording.work_waits) {
    if (earlier->queue_.get() != this) earlier->wait();
  }
}

std::shared_ptr<Fence> Queue::run(Submission& work) {
  if (should_fail(faults::Site::CommandBuffer)) {
    throw BackendError("a command buffer failed on " + to_string(device_) +
                       ": a fault was injected.");
  }
  const std::span<const Launch> launches = work.recording_->launches;
  dispatches_run.add(launches.size());
  if (launches.empty()) return nullptr;
  if (wants_launch_times()) {
    work.times_ = run_timed(*driver_, launches);
    return nullptr;
  }
  std::shared_ptr<Fence> fence = work.recording_->is_continued ? driver_->defer(launches) : nullptr;
  if (!fence) driver_->run(launches);
  return fence;
}

void Queue::collect() {
  Lock lock(mutex_);
  collect(lock);
}

void Queue::collect(Lock& lock) {
  if (collecting_ || started_.empty()) return;
  collecting_ = true;
  while (!started_.empty()) {
    const std::shared_ptr<Submission> work = started_.front();
    std::exception_ptr device_error;
    try {
      if (work->fence_ && !work->fence_->passed()) break;
    } catch (...) {
      device_error = std::current_exception();
    }
    finish(lock, *work, device_error);
  }
  collecting_ = false;
  progress_.notify_all();
}

/// When a waiter wakes, the buffers are let go, the timelines signalled and the count down.
void Queue::finish(Lock& lock, Submission& work, std::exception_ptr device_error) {
  std::unique_ptr<Recording> recording = std::move(work.recording_);
  // Work that it waited for on this queue may have failed after this was started.
  for (const std::shared_ptr<Submission>& earlier : recording->work_waits) {
    if (!work.error_ && earlier->queue_.get() == this) work.error_ = earlier->error_;
  }
  if (!work.error_) work.error_ = std::move(device_error);
  lock.unlock();
  if (std::exception_ptr error = work.error_ ? nullptr : error_of_files(*recording)) {
    const Lock relock(mutex_);
    work.error_ = std::move(error);
  }
  if (work.times_ && !work.error_) {
    report_launch_times(device_, *driver_, *recording, *work.times_, timed_until_);
  }
  work.times_.reset();
  for (const auto& handler : recording->handlers) handler(work.error_);
  let_go(*recording);
  lock.lock();

  work.fence_.reset();
  if (!unseen_error_ && !work.is_abandoned_ && !work.cancellation_.is_requested)
    unseen_error_ = work.error_;
  started_.pop_front();
  completed_ = work.tick_;
  for (const TimelinePoint& point : recording->signals) {
    point.timeline.fail(point.value, work.error_);
  }
  recording->signals.clear();
  work.done_.store(true, std::memory_order_release);
  if (spare_recordings_.size() < most_spare_recordings) {
    spare_recordings_.push_back(std::move(recording));
  }
}

/// Empties all but the signals.
void Queue::let_go(Recording& recording) {
  for (const Buffer& buffer : recording.held_until_done) {
    if (is_on_queue(buffer, *this)) buffer.allocation()->references -= Allocation::one_use;
  }
  recording.held_until_done.clear();
  recording.launches.clear();
  recording.args.clear();
  recording.inline_chunks.clear();
  recording.embedded.clear();
  recording.origins.clear();
  recording.kernels.clear();
  recording.timeline_waits.clear();
  recording.work_waits.clear();
  recording.handlers.clear();
  recording.is_continued = false;
}

bool Queue::wait_through(Tick tick, Patience patience, const Submission* wanted) {
  const auto deadline = std::chrono::steady_clock::now() + brief_patience;
  Lock lock(mutex_);
  while (completed_ < tick) {
    if (patience == Patience::Brief && std::chrono::steady_clock::now() > deadline) return false;
    if (!started_.empty() && !collecting_) {
      const Tick last = std::min(tick, started_.back()->tick_);
      if (const std::shared_ptr<Fence> fence = started_[last - started_.front()->tick_]->fence_) {
        lock.unlock();
        try {
          fence->wait();
        } catch (const BackendError&) {  // Collecting meets it again, and gives it to the work.
        }
        lock.lock();
      }
      collect(lock);
    } else if (can_start_on_caller() && waiting_.front()->tick_ <= tick) {
      start_next(lock);
    } else if (stalled_ && patience == Patience::Bounded) {
      const Tick before = completed_;
      const auto moved = [&] { return !stalled_ || completed_ != before; };
      if (!progress_.wait_for(lock, bounded_patience, moved)) return false;
    } else {
      if (!has_starter_ && !starting_ && !waiting_.empty()) wake_starter();  // As after a fork.
      progress_.wait_for(lock, brief_patience);
      if (completed_ < tick) cancel_abandoned(wanted);
    }
  }
  return true;
}

void Queue::abandon() {
  const Lock lock(mutex_);
  for (const std::shared_ptr<Submission>& work : waiting_)
    work->is_abandoned_ |= work->committer_ == std::this_thread::get_id();
}

/// Once one has outlasted the grace period, those behind it get none.
void Queue::cancel_abandoned(const Submission* wanted) {
  if (!starting_ || !waiting_.front()->is_long_ || !waiting_.front()->is_abandoned_ ||
      std::chrono::steady_clock::now() < long_since_ + grace_period)
    return;
  std::unordered_set needed{wanted};
  for (std::size_t i = waiting_.size(); i-- > 0;) {
    if (!needed.contains(waiting_[i].get())) continue;
    for (const auto& earlier : waiting_[i]->recording_->work_waits) needed.insert(earlier.get());
  }
  if (needed.contains(waiting_.front().get())) return;
  for (const std::shared_ptr<Submission>& work : waiting_) {
    if (work->is_abandoned_ && !needed.contains(work.get())) work->cancel();
  }
}

void Queue::cancel_long_work() {
  Lock lock(mutex_);
  progress_.wait_for(lock, grace_period,
                     [&] { return std::ranges::none_of(waiting_, &Submission::is_long); });
  for (const std::shared_ptr<Submission>& work : waiting_) work->cancel();
}

std::size_t Queue::in_flight() {
  Lock lock(mutex_);
  collect(lock);
  return committed_ - completed_;
}

void Queue::wait_for_capacity(std::size_t count) {
  count = std::max<std::size_t>(count, 1);
  while (in_flight() >= count) wait_through(committed() - count + 1);
}

void Queue::report_unseen_error() {
  const Lock lock(mutex_);
  if (unseen_error_) std::rethrow_exception(std::exchange(unseen_error_, nullptr));
}

void Queue::mark_seen(const std::exception_ptr& error) {
  const Lock lock(mutex_);
  if (unseen_error_ == error) unseen_error_ = nullptr;
}

void Queue::hold_for_fork() {
  Lock lock(mutex_);
  progress_.wait(lock, [&] { return (!starting_ || stalled_) && !collecting_; });
  lock.release();
}

void Queue::forget_threads() {
  starting_ = stalled_ = has_starter_ = has_watcher_ = false;
  // The old ones count waiters that will never wake.
  std::construct_at(&progress_);
  std::construct_at(&chores_);
}

void Queue::wake_starter() {
  if (has_starter_) return chores_.notify_all();
  std::thread([self = shared_from_this(), this] {
    Lock lock(mutex_);
    const auto has_work = [&] { return !waiting_.empty() && !starting_; };
    const bool spins = !is_host() && pool_size() > 2;
    while (chores_.wait_for(lock, idle_thread_lifetime, has_work)) {
      start_next(lock);
      if (spins) spin_until(lock, committed_, has_work);
    }
    has_starter_ = false;
  }).detach();
  has_starter_ = true;
}

void Queue::wake_watcher(Tick tick) {
  watched_ = std::max(watched_, tick);
  if (has_watcher_) return chores_.notify_all();
  std::thread([self = shared_from_this(), this] {
    Lock lock(mutex_);
    while (chores_.wait_for(lock, idle_thread_lifetime, [&] { return completed_ < watched_; })) {
      const Tick next = completed_ + 1;
      lock.unlock();
      wait_through(next);
      lock.lock();
    }
    has_watcher_ = false;
  }).detach();
  has_watcher_ = true;
}

}  // namespace ferrule::detail

namespace ferrule {

bool Submitted::done() const { return !submission_ || submission_->poll(); }

void Submitted::wait() const {
  if (submission_) submission_->wait();
}

}  // namespace ferrule
