#include "plan/execute/running.h"

#include <algorithm>

#include "base/counters.h"
#include "ferrule/error.h"
#include "plan/execute/checks.h"
#include "plan/execute/offloader.h"
#include "plan/execute/stages.h"
#include "plan/index_checks.h"
#include "plan/interruption.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// How far the host may run ahead of a device.
constexpr std::size_t stages_in_flight = 32;
/// The same for an `async_eval` on a GPU, once it has begun. Or queueing a decoder's next step, in
/// which its caches may grow, would hold up this step's token.
constexpr std::size_t stages_queued_ahead = 256;
/// A repeated eval starts short stages together, as one graph on CUDA: at first few steps, so that
/// the device has work, and then as many as it has started so far.
constexpr StepId fewest_started_together = 8;
constexpr StepId most_started_together = 128;

class Runner final : public Stager {
 public:
  Runner(Tape& tape, const Plan& plan, Commit mode, Repetition* repetition)
      : Stager(tape, plan, repetition != nullptr ? &repetition->stages : nullptr),
        own_tape_(tape),
        mode_(mode),
        repetition_(repetition),
        index_checks_(
            tape, plan,
            repetition != nullptr ? repetition->suspects_of_checks() : entries_with_checks(tape)) {
    for (const EntryId input : plan.aliased_inputs) publish_aliases(input);
    if (Offloader::is_needed(tape, plan)) offloader_.emplace(tape, plan);
  }

  /// After a failure.
  void start_deferred() const {
    if (started_ != committed_) Device::get(plan_.steps[started_].device).command_buffer().commit();
  }

  const bool checks = is_checking();

 private:
  void begin_stage(const Device& device) override {
    poll_interruption_();
    had_nan_ = checks && check_inputs(tape_, plan_, plan_.steps[first_]);
    if (started_ != committed_) return;
    const bool runs_ahead = first_ != 0 && device.id() != cpu && !tape_.spills() &&
                            (mode_ == Commit::Asynchronous || repetition_ != nullptr);
    const std::size_t most = runs_ahead ? stages_queued_ahead : stages_in_flight;
    Queue& queue = *device.state().queue;
    // Asking the device may have to wait for the thread that is starting the last stage.
    if (first_ != 0 && repetition_ != nullptr && queue.committed() - queue.completed() < most)
      return;
    while (queue.in_flight() >= most) wait_interruptibly(queue, queue.committed() - most + 1);
  }

  [[nodiscard]] bool is_away(const Device& device, EntryId value) const override {
    if (offloader_) return offloader_->transfers().is_away(device, value);
    const Node& node = tape_.node(value);
    return node.is_evaluated() && node.storage->size_bytes() >= fewest_bytes_evicted &&
           !node.storage->is_on(memory_of(device));
  }

  Slot bring(const Device& device, EntryId value) override {
    const Node& node = tape_.node(value);
    Storage& storage = *node.storage;
    if (auto view = offloader_ ? offloader_->view_on_host(device, value) : std::nullopt)
      return {std::move(*view), storage.size_bytes(), false};
    const bool is_only_owner = !tape_[value].is_held && node.storage.use_count() == 1;
    // What was offloaded can be donated once it is back.
    if (is_only_owner && storage.history.is_streamed()) storage.on(device, label_of(node));
    if (offloader_) offloader_->transfers().let_go(value);
    // Asked before this stage takes a reference to the buffer itself.
    const bool may_overwrite = is_only_owner && storage.may_overwrite(device.id());
    // The label names a copy, which is not made of what is in the device's own memory.
    const Label label = storage.is_on(device.id()) ? Label{} : label_of(node);
    return {storage.on(device, label), storage.size_bytes(), may_overwrite};
  }

  Buffer allocate(const Device& device, const Request& request) override {
    return device.state().allocator.allocate(request);
  }

  bool make_way() override { return offloader_ && offloader_->transfers().make_way(); }

  void launch(const Device& device) override {
    Encoder encoder(device);
    for (const Slot& slot : slots()) encoder.commands().wait(slot.copy.ready);
    Binding bound = binding(encoder);
    bound.index_checks = &index_checks_;
    const auto encode = [&](StepId first, StepId end) {
      repetition_ != nullptr ? repetition_->encode(bound, first, end)
                             : encode_steps(bound, first, end);
    };
    offloader_ ? offloader_->encode(bound, first_, end_, encode) : encode(first_, end_);
    const bool is_awaited = may_fail(first_);
    if (offloader_ && !is_awaited) offloader_->transfers().record(encoder, end_);
    const bool is_continued = encoder.recording().is_continued = !is_awaited && may_defer(device);
    const Submitted work = encoder.commands().commit(is_awaited ? Commit::WillWait : mode_);
    committed_ = end_;
    if (!is_continued) started_ = end_;
    index_checks_.note_commit(steps(), work);
    if (work.submission()->is_long() && (is_awaited || can_restart())) {
      wait_or_cancel(work);
    } else if (is_awaited) {
      work.wait();
    }
    if (offloader_) offloader_->transfers().note_commit(work);
    publish(device, work);
    stages_run.add();
  }

  [[nodiscard]] bool may_defer(const Device& device) const {
    return repetition_ != nullptr && device.id() != cpu && end_ < std::ssize(plan_.steps) &&
           plan_.steps[end_].device == device.id() &&
           end_ - started_ < std::clamp(started_, fewest_started_together, most_started_together);
  }

  [[nodiscard]] std::span<const Step> steps() const {
    return std::span(plan_.steps).subspan(first_, end_ - first_);
  }

  /// Whether the caller waits anyway, and the stage neither overwrites an input nor runs users'
  /// code.
  [[nodiscard]] bool can_restart() const {
    const auto is_donated = [](const Slot& slot) {
      return slot.is_input && slot.has_changed_hands;
    };
    const auto is_custom = [&](const Step& step) { return tape_[step.root].kind == Kind::Custom; };
    return mode_ == Commit::WillWait && std::ranges::none_of(slots(), is_donated) &&
           std::ranges::none_of(steps(), is_custom);
  }

  /// See Note [Interruption].
  static void wait_or_cancel(const Submitted& work) {
    try {
      wait_interruptibly(work);
    } catch (const Interrupted&) {
      work.submission()->cancel();
      throw;
    }
  }

  void publish(const Device& device, const Submitted& work) {
    for (const Step& step : steps()) {
      for_each_output(step, [&](EntryId value, Slot& slot) {
        Node& node = tape_.node(value);
        if (slot.is_input && slot.has_changed_hands)
          device.state().allocator.relabel(slot.copy.buffer, label_of(node));
        slot.copy.ready = work;
        std::shared_ptr<Storage> storage = make_storage(std::move(slot.copy), slot.size_bytes);
        storage->index_check = index_checks_.covering(value);
        set_evaluated(value, std::move(storage));
        publish_aliases(value);
      });
      if (tape_[step.root].kind == Kind::Custom) set_evaluated(step.root, nullptr);
    }
  }

  void publish_aliases(EntryId value) {
    for (const EntryId alias : plan_.values[value].aliases) {
      set_evaluated(alias, tape_.node(value).storage);
    }
  }

  void set_evaluated(EntryId id, std::shared_ptr<Storage> storage) {
    if (repetition_ != nullptr) return repetition_->set_evaluated(id, std::move(storage));
    tape_.node(id).set_evaluated(std::move(storage));
  }

  void end_stage() override {
    if (checks && !had_nan_ && end_ != first_) check_outputs(tape_, plan_.steps[first_]);
    if (offloader_) offloader_->note_launches(first_, end_);
    if (repetition_ != nullptr) return repetition_->release(end_);
    for (StepId step = first_; step < end_; ++step) {
      for (const EntryId entry : plan_.steps[step].releases) {
        // Its Custom would keep it for as long as any other result is needed.
        if (tape_[entry].kind == Kind::Result && !tape_[entry].is_held)
          tape_.node(entry).storage.reset();
        own_tape_.release(entry);
      }
    }
  }

  Tape& own_tape_;
  const Commit mode_;
  Repetition* const repetition_;
  // The steps between these are committed, and may be waiting for the next.
  StepId started_ = 0;
  StepId committed_ = 0;
  IndexChecks index_checks_;
  InterruptionPoll poll_interruption_;
  bool had_nan_ = false;
  std::optional<Offloader> offloader_;
};

}  // namespace

void run_plan(Tape& tape, const Plan& plan, Commit mode, Repetition* repetition) {
  Runner runner(tape, plan, mode, repetition);
  try {
    runner.run(runner.checks ? Stager::Length::OneStep : Stager::Length::ManySteps);
  } catch (...) {
    runner.start_deferred();
    throw;
  }
}

}  // namespace ferrule::detail
