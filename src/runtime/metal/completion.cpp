#include "runtime/metal/completion.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "ferrule/error.h"
#include "runtime/metal/selectors.h"

namespace ferrule::detail::metal {
namespace {

/// Short work ends sooner than a sleeping thread would wake.
constexpr std::chrono::microseconds spin_time{50};

std::string_view cause_of(Integer code) {
  switch (code) {
    case 2: return "it ran for too long";
    case 3: return "a kernel touched memory that it may not";
    case 4: return "the system took the GPU away from this process";
    case 8: return "the GPU ran out of memory; lower the memory limit";
    case 11: return "the GPU was removed";
    case 12: return "a kernel overflowed its stack";
    default: return "Metal reports an error";
  }
}

class CompletionFence final : public Fence {
 public:
  CompletionFence(CompletionPointer last, std::vector<CompletionPointer> own, Moment moment)
      : last_(std::move(last)), own_(std::move(own)), moment_(std::move(moment)) {}

  [[nodiscard]] bool passed() const override {
    const auto has_ended = [](const CompletionPointer& work) { return !work || work->has_ended(); };
    if (!has_ended(last_) || !std::all_of(own_.begin(), own_.end(), has_ended)) {
      require_usable();
      return false;
    }
    throw_if_failed();
    return true;
  }

  void wait() const override {
    if (last_) last_->wait();
    for (const CompletionPointer& work : own_) work->wait();
    throw_if_failed();
  }

  [[nodiscard]] double seconds_since(const Fence& earlier) const override {
    const Moment& start = static_cast<const CompletionFence&>(earlier).moment_;
    if (!start.of->has_ended() || !moment_.of->has_ended()) return 0;
    return std::max(seconds_of(moment_) - seconds_of(start), 0.0);
  }

 private:
  static double seconds_of(const Moment& moment) {
    return moment.edge == Moment::Edge::Start ? moment.of->start_seconds : moment.of->end_seconds;
  }

  void throw_if_failed() const {
    for (const CompletionPointer& work : own_) {
      if (!work->failure.empty()) throw BackendError(work->failure);
    }
  }

  CompletionPointer last_;
  std::vector<CompletionPointer> own_;
  Moment moment_;
};

}  // namespace

void Completion::attach(const std::shared_ptr<Completion>& completion, Id command_buffer) {
  using Reference = std::shared_ptr<Completion>;
  const auto handler = [](const Block* block, Id ended) {
    const std::unique_ptr<Reference> self(static_cast<Reference*>(block->context));
    (*self)->end(ended);
  };
  const Block block(handler, new Reference(completion));
  selectors::add_completed_handler(command_buffer, &block);
}

void Completion::end(Id command_buffer) {
  {
    const Pool pool;
    start_seconds = selectors::gpu_start_time(command_buffer);
    end_seconds = selectors::gpu_end_time(command_buffer);
    if (selectors::status(command_buffer) != status_completed) {
      Id error = selectors::error(command_buffer);
      failure = fmt::format("a command buffer failed on Metal: {} ({}).",
                            cause_of(error == nullptr ? 0 : selectors::code(error)),
                            describe_error(error));
    }
  }
  const std::lock_guard lock(mutex_);
  ended_.store(true, std::memory_order_release);
  changed_.notify_all();
}

void Completion::wait() const {
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  while (!has_ended() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  if (has_ended()) return;
  require_usable();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return has_ended(); });
}

std::shared_ptr<Fence> make_fence(CompletionPointer last, std::vector<CompletionPointer> own,
                                  Moment moment) {
  return std::make_shared<CompletionFence>(std::move(last), std::move(own), std::move(moment));
}

}  // namespace ferrule::detail::metal
