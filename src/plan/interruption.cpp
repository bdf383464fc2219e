#include "plan/interruption.h"

#include <atomic>

#include "ferrule/eval.h"
#include "runtime/device_state.h"

namespace ferrule {
namespace detail {
namespace {

std::atomic<const Interruption*> current{nullptr};

void throw_if_interrupted() {
  const Interruption* interruption = current.load(std::memory_order_acquire);
  if (interruption != nullptr && interruption->is_pending()) throw Interrupted{};
}

}  // namespace

void InterruptionPoll::operator()() {
  if (current.load(std::memory_order_relaxed) == nullptr) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < due_) return;
  if (std::exchange(due_, now + brief_patience) != decltype(due_){}) throw_if_interrupted();
}

void wait_interruptibly(const Submitted& work) {
  while (work.submission() && !work.submission()->wait(Patience::Brief)) throw_if_interrupted();
}

void wait_interruptibly(Queue& queue, Tick tick) {
  while (!queue.wait_through(tick, Patience::Brief)) throw_if_interrupted();
}

void handle_interruption() {
  try {
    if (const Interruption* interruption = current.load()) interruption->handle();
  } catch (...) {
    Device::cpu().state().queue->abandon();
    throw;
  }
}

}  // namespace detail

void set_interruption(const Interruption* interruption) { detail::current = interruption; }

void synchronize(StreamOrDevice where) {
  detail::Queue& queue = *Device::get(where.device()).state().queue;
  const detail::Tick last = queue.committed();
  detail::handling_interruptions([&] { wait_interruptibly(queue, last); });
  queue.report_unseen_error();
}

}  // namespace ferrule
