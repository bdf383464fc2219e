#include "kernels/control/control.h"

#include <algorithm>
#include <atomic>

#include "base/cancellation.h"
#include "base/thread_pool.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// A GPU gets so many launches at once, which CUDA replays as a graph when they come again. The CPU
/// gets few, which stay in its first cache.
constexpr std::size_t launches_for_gpu = 256;
constexpr std::size_t launches_for_cpu = 16;
/// With more in a turn, making a CUDA graph would take longer than the host's decisions do.
constexpr double most_launches_captured = 4096;

/// If so, the other threads of the pool have shares of their own.
constinit thread_local bool is_in_share = false;

using Operands = SmallVector<BoundArg, 16>;

void append(const Routine& routine, std::span<const BoundArg> operands, Recording& list) {
  SmallVector<const BoundArg*, 16> pointers;
  for (const BoundArg& operand : operands) pointers.push_back(&operand);
  routine.launches.append_to(list, pointers);
}

Work work_of(const Effort& effort) {
  const auto bounded = [](double count) {
    return static_cast<std::uint64_t>(std::min(count, 0x1p56));
  };
  return {bounded(effort.bytes), bounded(effort.flops)};
}

void dispatch(Encoder& encoder, const Pipeline& pipeline, std::size_t scratch_bytes,
              std::span<const Arg> operands) {
  SmallVector<Arg, 16> args{scratch_bytes != 0 ? encoder.scratch(scratch_bytes).write()
                                               : unused_argument(*operands.front().buffer)};
  args.append(operands.begin(), operands.end());
  encoder.commands().dispatch(
      pipeline, {}, {}, {args.data(), args.size()},
      work_of(static_cast<const ControlKernel&>(*pipeline.kernel()).effort()));
}

class CallKernel final : public ControlKernel {
 public:
  CallKernel(std::string name, const Device& device, RoutineHandle its_routine, Effort effort)
      : ControlKernel(std::move(name), device, effort), routine(std::move(its_routine)) {}

  void launch(const Launch& launch, void* native_queue) const override {
    start(*routine, launch.args, native_queue);
  }

  const RoutineHandle routine;
};

class RepeatingKernel : public ControlKernel {
 public:
  RepeatingKernel(const Device& device, std::vector<RoutineHandle> routines, std::int64_t count,
                  std::vector<Cursor> cursors)
      : ControlKernel("turns", device, routines[0]->effort.times(static_cast<double>(count))),
        routines_(std::move(routines)),
        count_(count),
        cursors_(std::move(cursors)) {}

  /// For any one of its routines.
  [[nodiscard]] std::int64_t scratch_bytes() const {
    std::size_t most = 0;
    for (const RoutineHandle& routine : routines_) most = std::max(most, routine->scratch_bytes);
    return static_cast<std::int64_t>(most);
  }

 protected:
  void place(const Launch& launch, std::int64_t turn, Operands& operands) const {
    for (std::size_t i = 0; i < cursors_.size(); ++i) {
      const auto& [arg, stride_bytes, when, other] = cursors_[i];
      const bool switches = (when == Cursor::Switch::OnOddTurns && turn % 2 != 0) ||
                            (when == Cursor::Switch::OnLastTurn && turn == count_ - 1);
      operands[1 + i] =
          switches ? launch.args[1 + other] : moved_by(launch.args[1 + arg], turn * stride_bytes);
    }
  }

  const std::vector<RoutineHandle> routines_;
  const std::int64_t count_;
  const std::vector<Cursor> cursors_;
};

class TurnsKernel final : public RepeatingKernel {
 public:
  TurnsKernel(const Device& device, std::vector<RoutineHandle> routines, std::int64_t count,
              std::vector<Cursor> cursors, TurnLength length)
      : RepeatingKernel(device, std::move(routines), count, std::move(cursors)), length_(length) {}

  void launch(const Launch& launch, void* native_queue) const override {
    const bool is_gpu = device_.id() != cpu;
    // Work that may be cancelled must not be queued far ahead.
    const bool paces = is_gpu && current_cancellation() != nullptr && !is_captured(native_queue);
    const std::size_t most = length_ == TurnLength::Long ? 1
                             : is_gpu                    ? launches_for_gpu
                                                         : launches_for_cpu;
    Operands operands(1 + cursors_.size(), launch.args[0]);
    Recording list;
    std::shared_ptr<Fence> earlier;
    for (std::int64_t turn = 0; turn < count_; ++turn) {
      place(launch, turn, operands);
      append(*routines_[turn % routines_.size()], operands, list);
      if (list.launches.size() < most && turn + 1 < count_) continue;
      cancellation_point();
      start(list, native_queue);
      if (!paces) continue;
      if (const auto fence = std::exchange(earlier, driver_.fence(Timing::Off))) fence->wait();
    }
  }

 private:
  const TurnLength length_;
};

class SharesKernel final : public RepeatingKernel {
 public:
  using RepeatingKernel::RepeatingKernel;

  [[nodiscard]] std::int64_t threads() const { return std::min<std::int64_t>(count_, pool_size()); }

  void launch(const Launch& launch, void* native_queue) const override {
    std::atomic<std::int64_t> next{0};
    parallel_for(threads(), [&](std::int64_t thread) {
      const struct Scope {
        bool was_in_share = std::exchange(is_in_share, true);
        ~Scope() { is_in_share = was_in_share; }
      } scope;
      Operands operands(1 + cursors_.size(), moved_by(launch.args[0], thread * scratch_bytes()));
      for (std::int64_t share = next++; share < count_; share = next++) {
        place(launch, share, operands);
        start(*routines_[share + 1 < count_ ? 0 : 1], operands, native_queue);
      }
    });
  }
};

/// Only CUDA has them.
std::unique_ptr<ConditionalGraphs> graphs_for(const Device& device) {
  return device.info().backend == Backend::Cuda ? make_conditional_graphs(device) : nullptr;
}

class WhileKernel final : public ControlKernel {
 public:
  WhileKernel(const Device& device, RoutineHandle routine, std::size_t flag_count,
              TurnLength length)
      : ControlKernel("while", device, endless(routine->effort)),
        routine_(std::move(routine)),
        flag_count_(flag_count),
        graphs_(graphs_for(device)),
        prefers_graph_(graphs_ && length == TurnLength::Short && effort().can_capture &&
                       effort().launch_count <= most_launches_captured) {}

  void launch(const Launch& launch, void* native_queue) const override {
    const auto record = [&](void* stream) {
      graphs_->add(stream, ConditionalGraphs::Test::While, launch.args[1], flag_count_,
                   [&](void* inner) { start(*routine_, launch.args, inner); });
    };
    if (is_captured(native_queue)) return record(native_queue);
    if (prefers_graph_) {
      std::vector<void*> addresses;
      for (const BoundArg& arg : launch.args) addresses.push_back(arg.address);
      if (graphs_->run(native_queue, addresses, record)) return;
    }
    Recording list;
    while (read_flags(launch.args[1], flag_count_)) {
      cancellation_point();
      append(*routine_, launch.args, list);
      start(list, native_queue);
    }
  }

 private:
  static Effort endless(Effort effort) {
    effort.is_long = true;
    return effort;
  }

  const RoutineHandle routine_;
  const std::size_t flag_count_;
  const std::unique_ptr<ConditionalGraphs> graphs_;
  const bool prefers_graph_;
};

class BranchKernel final : public ControlKernel {
 public:
  BranchKernel(const Device& device, RoutineHandle if_true, RoutineHandle if_false)
      : ControlKernel("branch", device, Effort(if_true->effort) += if_false->effort),
        routines_{std::move(if_true), std::move(if_false)},
        graphs_(graphs_for(device)) {}

  void launch(const Launch& launch, void* native_queue) const override {
    if (!is_captured(native_queue))
      return start(*routines_[read_flags(launch.args[1], 1) ? 0 : 1], launch.args, native_queue);
    using enum ConditionalGraphs::Test;
    for (std::size_t side = 0; side < 2; ++side) {
      graphs_->add(native_queue, side == 0 ? If : Unless, launch.args[1], 1,
                   [&](void* inner) { start(*routines_[side], launch.args, inner); });
    }
  }

 private:
  const std::array<RoutineHandle, 2> routines_;
  const std::unique_ptr<ConditionalGraphs> graphs_;
};

}  // namespace

ControlKernel::ControlKernel(std::string name, const Device& device, const Effort& effort)
    : Kernel(std::move(name),
             {.device = device.id(), .is_control = true, .is_long = effort.is_long}),
      device_(device),
      driver_(*device.state().driver),
      effort_(effort) {}

bool ControlKernel::is_captured(void* native_queue) const {
  return device_.info().backend == Backend::Cuda && native_queue != driver_.native_queue();
}

void ControlKernel::start(Recording& list, void* native_queue) const {
  seal(list);
  if (is_in_share || is_captured(native_queue)) {
    for (const Launch& launch : list.launches) launch.kernel->launch(launch, native_queue);
  } else if (!list.launches.empty()) {
    driver_.run(list.launches);
  }
  list.launches.clear();
  list.args.clear();
  list.inline_chunks.clear();
}

void ControlKernel::start(const Routine& routine, std::span<const BoundArg> operands,
                          void* native_queue) const {
  Recording list;
  append(routine, operands, list);
  start(list, native_queue);
}

bool ControlKernel::read_flags(const BoundArg& flags, std::size_t count) const {
  const auto has_any = [&](const std::uint8_t* first) {
    return std::any_of(first, first + count, [](std::uint8_t flag) { return flag != 0; });
  };
  if (device_.id() == cpu) return has_any(static_cast<const std::uint8_t*>(flags.address));
  driver_.fence(Timing::Off)->wait();
  // Metal's shared buffers are at the host's addresses, and arrays are in those.
  if (device_.info().backend == Backend::Metal)
    return has_any(static_cast<const std::uint8_t*>(flags.address));
  SmallVector<std::uint8_t, 64> copy(count);
  driver_.read(copy.data(), reinterpret_cast<Address>(flags.address), count);
  return has_any(copy.data());
}

Pipeline call_pipeline(std::string name, const Device& device, RoutineHandle routine,
                       bool is_long) {
  Effort effort = routine->effort;
  effort.is_long |= is_long;
  return Pipeline(
      std::make_shared<CallKernel>(std::move(name), device, std::move(routine), effort));
}

void encode_call(Encoder& encoder, const Pipeline& call, std::span<const Arg> operands) {
  dispatch(encoder, call, static_cast<const CallKernel&>(*call.kernel()).routine->scratch_bytes,
           operands);
}

void encode_turns(Encoder& encoder, std::vector<RoutineHandle> routines, std::int64_t count,
                  std::vector<Cursor> cursors, TurnLength length, std::span<const Arg> args) {
  const auto kernel = std::make_shared<TurnsKernel>(encoder.device(), std::move(routines), count,
                                                    std::move(cursors), length);
  dispatch(encoder, Pipeline(kernel), kernel->scratch_bytes(), args);
}

void encode_shares(Encoder& encoder, RoutineHandle routine, RoutineHandle last, std::int64_t count,
                   std::vector<Cursor> cursors, std::span<const Arg> args) {
  const auto kernel = std::make_shared<SharesKernel>(
      encoder.device(), std::vector{std::move(routine), std::move(last)}, count,
      std::move(cursors));
  dispatch(encoder, Pipeline(kernel), kernel->threads() * kernel->scratch_bytes(), args);
}

void encode_while(Encoder& encoder, RoutineHandle routine, std::size_t flag_count,
                  TurnLength length, std::span<const Arg> operands) {
  const std::size_t scratch_bytes = routine->scratch_bytes;
  dispatch(encoder,
           Pipeline(std::make_shared<WhileKernel>(encoder.device(), std::move(routine), flag_count,
                                                  length)),
           scratch_bytes, operands);
}

void encode_branch(Encoder& encoder, RoutineHandle if_true, RoutineHandle if_false,
                   std::span<const Arg> operands) {
  const std::size_t scratch_bytes = std::max(if_true->scratch_bytes, if_false->scratch_bytes);
  dispatch(encoder,
           Pipeline(std::make_shared<BranchKernel>(encoder.device(), std::move(if_true),
                                                   std::move(if_false))),
           scratch_bytes, operands);
}

}  // namespace ferrule::detail
