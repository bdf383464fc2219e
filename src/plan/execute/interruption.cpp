#include "plan/execute/interruption.h"

#include <atomic>

#include "ferrule/eval.h"

namespace ferrule {
namespace {

constexpr std::chrono::milliseconds poll_interval{100};

std::atomic<const Interruption*> current{nullptr};

}  // namespace

void set_interruption(const Interruption* interruption) { current = interruption; }

void detail::InterruptionPoll::operator()() {
  const Interruption* interruption = current.load(std::memory_order_acquire);
  if (interruption == nullptr) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < due_) return;
  const bool has_begun = due_ != decltype(due_){};
  due_ = now + poll_interval;
  if (has_begun && interruption->is_pending()) throw Interrupted{};
}

void detail::handle_interruption() {
  if (const Interruption* interruption = current.load()) interruption->handle();
}

}  // namespace ferrule
