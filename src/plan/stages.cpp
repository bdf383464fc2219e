#include "plan/stages.h"

#include <algorithm>

#include "base/counters.h"
#include "base/sizes.h"
#include "ferrule/error.h"
#include "plan/arena.h"
#include "plan/binding.h"
#include "plan/checks.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// The first stage is short, so that the device starts while the host binds the next.
constexpr StepId steps_in_first_stage = 16;
constexpr StepId steps_in_a_stage = 64;
/// A stage holds all its inputs and outputs at once, so this bounds what staging adds to the peak.
/// A step that writes more is a stage of its own.
constexpr std::size_t bytes_in_a_stage = 4 * mebibyte;
/// How far the host may run ahead of a device.
constexpr std::size_t stages_in_flight = 32;

/// Memory that one value has after another, as steps work in place.
struct Slot {
  Storage::Copy copy;  ///< It has a buffer from the start only if it is an input's.
  std::size_t size_bytes;
  EntryId value;  ///< The last to have it.
  StepId first_step;
  bool is_input;
  bool may_overwrite;
};

class Runner {
 public:
  Runner(Tape& tape, const Plan& plan, Commit mode)
      : tape_(tape), plan_(plan), mode_(mode), slot_of_(tape.size(), none), places_(tape.size()) {}

  void run() {
    for (const EntryId input : plan_.aliased_inputs) publish_aliases(input);
    const bool checks = is_checking();
    const auto step_count = static_cast<StepId>(plan_.steps.size());
    StepId most_steps = checks ? 1 : steps_in_a_stage;
    for (first_ = 0; first_ < step_count; first_ = end_) {
      const StepId wanted = std::min(most_steps, first_ == 0 ? steps_in_first_stage : most_steps);
      const bool had_nan = checks && check_inputs(tape_, plan_, plan_.steps[first_]);
      try {
        run_stage(std::min(first_ + wanted, step_count));
      } catch (const OutOfMemory&) {
        if (end_ - first_ <= 1) throw;
        most_steps = (end_ - first_) / 2;  // Shorter stages hold less at once.
        end_ = first_;
      }
      clear_stage();
      if (checks && !had_nan) check_outputs(tape_, plan_.steps[first_]);
      for (StepId step = first_; step < end_; ++step) {
        for (const EntryId entry : plan_.steps[step].releases) tape_.release(entry);
      }
    }
  }

 private:
  static constexpr std::int32_t none = -1;

  void run_stage(StepId limit) {
    const Device& device = Device::get(plan_.steps[first_].device);
    device.wait_for_capacity(stages_in_flight);
    choose_steps(device, limit);
    allocate(device);

    Encoder encoder(device);
    for (const Slot& slot : slots_) encoder.commands().wait(slot.copy.ready);
    const Binding binding{tape_, plan_, kernels_for(device.id()), encoder, places_};
    for (StepId step = first_; step < end_; ++step) encode_step(binding, plan_.steps[step]);
    const bool is_awaited = may_fail(first_);
    const Submitted work = encoder.commands().commit(is_awaited ? Commit::WillWait : mode_);
    if (is_awaited) work.wait();
    publish(work);
    stages_run.add();
  }

  [[nodiscard]] bool may_fail(StepId id) const {
    const EntryId root = plan_.steps[id].root;
    return tape_[root].kind == Kind::Custom &&
           tape_.node(root).payload_as<CustomPayload>().may_fail;
  }

  void choose_steps(const Device& device, StepId limit) {
    std::size_t stage_bytes = 0;
    for (StepId id = first_; id < limit && plan_.steps[id].device == device.id(); ++id) {
      if (id != first_ && (may_fail(id) || may_fail(first_))) return;
      const Step& step = plan_.steps[id];
      end_ = id + 1;
      for (const EntryId value : step.reads) {
        if (slot_of_[value] == none) add_input(device, value);
      }
      const SmallVector<Reuse, 2> reuses = choose_reuses(id);
      const auto is_reused = [&](EntryId value) {
        return std::any_of(reuses.begin(), reuses.end(),
                           [&](const Reuse& reuse) { return reuse.output == value; });
      };
      std::size_t step_bytes = 0;
      for (const EntryId value : step.writes) {
        if (!is_reused(value)) step_bytes += tape_.node(value).size_bytes();
      }
      stage_bytes += step_bytes;
      if (id != first_ && step_bytes != 0 && stage_bytes > bytes_in_a_stage) {
        end_ = id;
        return;
      }
      for (const Reuse& reuse : reuses) occupy(slot_of_[plan_.value_of[reuse.input]], reuse.output);
      for (const EntryId value : step.writes) {
        if (!is_reused(value))
          add_slot({{}, tape_.node(value).size_bytes(), value, id, false, true});
      }
    }
  }

  void occupy(std::int32_t slot, EntryId value) {
    slot_of_[value] = slot;
    slots_[slot].value = value;
    slots_[slot].may_overwrite &= !plan_.values[value].is_kept;
    placed_.push_back(value);
  }

  void add_slot(Slot slot) {
    const EntryId value = slot.value;
    slots_.push_back(std::move(slot));
    occupy(static_cast<std::int32_t>(slots_.size() - 1), value);
  }

  void add_input(const Device& device, EntryId value) {
    const Node& node = tape_.node(value);
    Storage& storage = *node.storage;
    // Asked before this stage takes a reference to the buffer itself.
    const bool may_overwrite = !tape_[value].is_held && node.storage.use_count() == 1 &&
                               storage.may_overwrite(device.id());
    add_slot({storage.on(device, label_of(node)), storage.size_bytes(), value, first_, true,
              may_overwrite});
  }

  [[nodiscard]] SmallVector<Reuse, 2> choose_reuses(StepId id) const {
    const Step& step = plan_.steps[id];
    SmallVector<Reuse, 2> chosen;
    for (const Reuse& reuse : step.reuses) {
      const EntryId value = plan_.value_of[reuse.input];
      const Slot& slot = slots_[slot_of_[value]];
      const Node& output = tape_.node(reuse.output);
      const auto conflicts = [&](const Reuse& other) {
        return other.output == reuse.output || plan_.value_of[other.input] == value;
      };
      if (slot.may_overwrite && plan_.values[value].last_use == id &&
          slot.size_bytes == output.size_bytes() && tape_.node(reuse.input).is_dense() &&
          tape_.node(reuse.input).has_aligned_storage &&
          std::none_of(chosen.begin(), chosen.end(), conflicts)) {
        chosen.push_back(reuse);
      }
    }
    return chosen;
  }

  [[nodiscard]] bool outlives_stage(EntryId value) const {
    return plan_.values[value].is_kept || plan_.values[value].last_use >= end_ || is_checking();
  }

  void allocate(const Device& device) {
    Allocator& allocator = device.state().allocator;
    Arena arena;
    bool has_temporaries = false;
    for (Slot& slot : slots_) {
      if (slot.is_input) continue;
      if (outlives_stage(slot.value)) {
        slot.copy.buffer = allocator.allocate(
            {slot.size_bytes, Ordering::QueueOrdered, label_of(tape_.node(slot.value))});
      } else {
        slot.copy.offset =
            arena.add(slot.size_bytes, slot.first_step, plan_.values[slot.value].last_use);
        has_temporaries = true;
      }
    }
    if (has_temporaries) {
      temporaries_ =
          allocator.allocate({arena.size_bytes(), Ordering::QueueOrdered, {"temporary arrays"}});
    }
    for (const EntryId value : placed_) {
      const Slot& slot = slots_[slot_of_[value]];
      const Storage::Copy& copy = slot.copy;
      places_[value] = {copy.buffer ? &copy.buffer : &temporaries_, copy.offset, copy.offset,
                        slot.size_bytes};
    }
  }

  void publish(const Submitted& work) {
    for (StepId id = first_; id < end_; ++id) {
      const Step& step = plan_.steps[id];
      for (const EntryId value : step.writes) {
        Slot& slot = slots_[slot_of_[value]];
        if (slot.value != value || !outlives_stage(value)) continue;
        slot.copy.ready = work;
        tape_.node(value).set_evaluated(
            std::make_shared<Storage>(std::move(slot.copy), slot.size_bytes));
        publish_aliases(value);
      }
      if (tape_[step.root].kind == Kind::Custom) tape_.node(step.root).set_evaluated(nullptr);
    }
  }

  void publish_aliases(EntryId value) {
    for (const EntryId alias : plan_.values[value].aliases) {
      tape_.node(alias).set_evaluated(tape_.node(value).storage);
    }
  }

  void clear_stage() {
    for (const EntryId value : placed_) slot_of_[value] = none;
    placed_.clear();
    slots_.clear();
    temporaries_ = {};
  }

  Tape& tape_;
  const Plan& plan_;
  const Commit mode_;

  // The stage at hand, which has the steps from `first_` up to `end_`.
  StepId first_ = 0;
  StepId end_ = 0;
  std::vector<Slot> slots_;
  std::vector<EntryId> placed_;
  Buffer temporaries_;
  std::vector<std::int32_t> slot_of_;  ///< For each entry.
  std::vector<Location> places_;       ///< For each entry.
};

}  // namespace

void run_plan(Tape& tape, const Plan& plan, Commit mode) { Runner(tape, plan, mode).run(); }

}  // namespace ferrule::detail
