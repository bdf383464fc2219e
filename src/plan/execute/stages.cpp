#include "plan/execute/stages.h"

#include <algorithm>

#include "base/prefetch.h"
#include "base/sizes.h"
#include "base/system.h"
#include "ferrule/error.h"
#include "kernels/kernel_set.h"
#include "plan/schedule/arena.h"

namespace ferrule::detail {
namespace {

/// The first stage is short, so that the device starts while the host binds the next.
constexpr StepId steps_in_first_stage = 16;
constexpr StepId steps_in_a_stage = 128;
/// A stage holds all its inputs and outputs at once, so this bounds what staging adds to the peak.
/// A step that writes more is a stage of its own.
constexpr std::size_t bytes_in_a_stage = 4 * mebibyte;
constexpr std::size_t fewest_cold_bytes = 32 * kibibyte;
/// The rest is the allocator's.
constexpr std::size_t bytes_read_of_allocation = 144;

}  // namespace

struct Stager::Layout {
  StepId end;
  std::size_t arena_bytes;
  std::vector<Brought> brought;
  std::vector<Slot> slots;  ///< They have no buffers.
  std::vector<std::pair<EntryId, std::int32_t>> placed;
  std::vector<const Allocation*> allocations = {};  ///< Where the inputs were. They may be gone.
};

Stager::Stager(const Tape& tape, const Plan& plan, Memory* memory)
    : tape_(tape), plan_(plan), memory_(memory != nullptr ? *memory : own_memory_) {
  slot_of_.resize(tape.size(), none);
  places_.resize(tape.size());
}

void Stager::run(Length length) {
  const auto step_count = static_cast<StepId>(plan_.steps.size());
  StepId most_steps = length == Length::OneStep ? 1 : steps_in_a_stage;
  StepId lone_step = -1;
  for (first_ = 0; first_ < step_count; first_ = end_) {
    const StepId wanted = std::min(most_steps, first_ == 0 ? steps_in_first_stage : most_steps);
    StepId limit = std::min(first_ + wanted, step_count);
    if (most_steps == steps_in_a_stage)
      limit = std::max(limit, plan_.steps[limit - 1].last_of_run + 1);
    if (first_ == lone_step) limit = first_ + 1;
    const Device& device = Device::get(plan_.steps[first_].device);
    try {
      begin_stage(device);
      const bool is_usual =
          keeps_layouts() && most_steps == steps_in_a_stage && first_ != lone_step;
      if (!is_usual || !reuse_layout(device)) {
        choose_steps(device, limit);
        lay_out_arena();
        if (is_usual) keep_layout();
      }
      allocate_slots(device);
      launch(device);
    } catch (const OutOfMemory&) {
      if (end_ - first_ > 1) {
        most_steps = std::min(end_ - first_, most_steps) / 2;  // Shorter stages hold less at once.
      } else if (tape_.spills() && limit - first_ > 1) {
        lone_step = first_;  // It may have held the inputs of a step that it then left out.
      } else if (!make_way()) {
        clear_stage();
        throw;
      }
      end_ = first_;
    } catch (...) {
      clear_stage();  // Its buffers may not outlive the derived class.
      throw;
    }
    clear_stage();
    end_stage();
  }
}

bool Stager::may_fail(StepId id) const {
  const EntryId root = plan_.steps[id].root;
  return tape_[root].kind == Kind::Custom && tape_.node(root).as<CustomAttributes>().may_fail;
}

/// A step that may keep the CPU for long shares its fate with no other: see Note [Interruption].
bool Stager::runs_alone(StepId id) const {
  const Step& step = plan_.steps[id];
  const Kind kind = tape_[step.root].kind;
  if (kind == Kind::Custom || step.device != cpu) return may_fail(id);
  if (kind == Kind::Matmul || kind == Kind::Composite) {
    const auto results = static_cast<double>(tape_.node(step.root).size);
    return std::ranges::any_of(tape_.inputs(step.root), [&](EntryId input) {
      return results * tape_.node(input).size >= 0x1p40;
    });
  }
  return step.fused && tape_.node(step.fused->domain).size >= std::int64_t{1} << 28;
}

Binding Stager::binding(Encoder& encoder) const {
  return {tape_, plan_, kernels_for(encoder.device().id()), encoder, places_};
}

/// False if there is none, or if an input is not as it was.
bool Stager::reuse_layout(const Device& device) {
  const auto found = memory_.layouts.find(first_);
  if (found == memory_.layouts.end()) return false;
  const Layout& layout = *found->second;
  const auto must_fetch = [&](const Brought& input) { return is_away(device, input.value); };
  if (tape_.spills() && std::ranges::any_of(layout.brought, must_fetch)) return false;
  end_ = layout.end;
  arena_bytes_ = layout.arena_bytes;
  // Bringing an input takes a lock, behind which each cache miss would come alone.
  for (const Allocation* allocation : layout.allocations)
    prefetch_object(allocation, bytes_read_of_allocation);
  slots_ = layout.slots;
  auto brought = layout.brought.begin();
  for (Slot& slot : slots_) {
    if (!slot.is_input) continue;
    Slot input = bring_input(device, brought->value);
    if (input.may_overwrite != (brought++)->may_overwrite || input.size_bytes != slot.size_bytes) {
      clear_stage();
      return false;
    }
    slot.copy = std::move(input.copy);
  }
  for (const auto& [value, slot] : layout.placed) {
    placed_.push_back(value);
    slot_of_[value] = slot;
  }
  return true;
}

void Stager::keep_layout() {
  Layout layout{end_, arena_bytes_, brought_, slots_, {}};
  for (Slot& slot : layout.slots) {
    if (slot.is_input)
      layout.allocations.push_back(std::exchange(slot.copy, {}).buffer.allocation());
  }
  for (const EntryId value : placed_) layout.placed.emplace_back(value, slot_of_[value]);
  memory_.layouts[first_] = std::make_shared<const Layout>(std::move(layout));
}

Stager::Slot Stager::bring_input(const Device& device, EntryId value) {
  Slot slot = bring(device, value);
  slot.may_overwrite &= !plan_.values[value].is_inlined;
  return slot;
}

void Stager::choose_steps(const Device& device, StepId limit) {
  std::size_t stage_bytes = 0;
  std::size_t dead_bytes = 0;
  const bool is_alone = runs_alone(first_);
  for (StepId id = first_; id < limit && plan_.steps[id].device == device.id(); ++id) {
    const Step& step = plan_.steps[id];
    const bool is_side_output = step.link == Step::Link::SideOutput;
    if (id != first_ && !is_side_output && (is_alone || runs_alone(id))) return;
    // What a stage fetches, it holds all at once, and a stage that is refused does not put it back.
    const auto must_fetch = [&](EntryId value) {
      return slot_of_[value] == none && is_away(device, value) &&
             (tape_.spills() || (tape_[value].kind == Kind::Input && !tape_[value].is_held &&
                                 tape_.node(value).storage->source()));
    };
    if (id != first_ && std::any_of(step.reads.begin(), step.reads.end(), must_fetch)) return;
    end_ = id + 1;
    for (const EntryId value : step.reads) {
      if (slot_of_[value] != none) continue;
      Slot slot = bring_input(device, value);
      if (keeps_layouts()) brought_.push_back({value, slot.may_overwrite});
      add_slot(std::move(slot), value, first_);
    }
    const SmallVector<Donation, 2> donations = choose_donations(id);
    const auto is_donated = [&](EntryId value) {
      return std::any_of(donations.begin(), donations.end(),
                         [&](const Donation& donation) { return donation.output == value; });
    };
    // A side output counts with the step that gives it, as apart they would do the work twice.
    std::size_t step_bytes = 0;
    for (const EntryId value : step.writes) {
      if (!is_donated(value) && !is_side_output) step_bytes += tape_.node(value).size_bytes();
    }
    if (id + 1 < limit && plan_.steps[id + 1].link == Step::Link::SideOutput)
      step_bytes += tape_.node(plan_.steps[id + 1].root).size_bytes();
    stage_bytes += step_bytes;
    // A longer stage adds to the peak only what its steps leave to be freed.
    const bool is_free =
        step.link != Step::Link::None && dead_bytes <= bytes_in_a_stage && !tape_.spills();
    if (id != first_ && step_bytes != 0 && stage_bytes > bytes_in_a_stage && !is_free) {
      end_ = id;
      return;
    }
    for (const Donation& donation : donations) {
      const std::int32_t slot = slot_of_[plan_.value_of[donation.input]];
      slots_[slot].has_changed_hands = true;
      occupy(slot, donation.output);
    }
    for (const EntryId value : step.writes) {
      if (!is_donated(value))
        add_slot({{}, tape_.node(value).size_bytes(), true, false}, value, id);
    }
    for (const EntryId value : step.reads) {
      const Slot& slot = slots_[slot_of_[value]];
      const bool is_held = slot.is_input ? tape_[value].is_held : plan_.values[value].is_kept;
      if (slot.value == value && plan_.values[value].last_use == id && !is_held)
        dead_bytes += slot.size_bytes;
    }
  }
}

void Stager::add_slot(Slot slot, EntryId value, StepId step) {
  slot.first_step = step;
  slots_.push_back(std::move(slot));
  occupy(static_cast<std::int32_t>(slots_.size() - 1), value);
}

void Stager::occupy(std::int32_t slot, EntryId value) {
  slot_of_[value] = slot;
  slots_[slot].value = value;
  slots_[slot].may_overwrite &= !plan_.values[value].is_kept;
  placed_.push_back(value);
}

SmallVector<Donation, 2> Stager::choose_donations(StepId id) const {
  const Step& step = plan_.steps[id];
  SmallVector<Donation, 2> chosen;
  for (const Donation& donation : step.donations) {
    const EntryId value = plan_.value_of[donation.input];
    const Slot& slot = slots_[slot_of_[value]];
    const Node& output = tape_.node(donation.output);
    const auto conflicts = [&](const Donation& other) {
      return other.output == donation.output || plan_.value_of[other.input] == value;
    };
    // The input may be a slice that leaves a little of its buffer out at the end.
    const std::size_t size_bytes = output.size_bytes();
    const bool fills_slot = slot.size_bytes >= size_bytes &&
                            slot.size_bytes - size_bytes <= size_bytes / 8 &&
                            tape_.node(donation.input).size_bytes() == size_bytes;
    if (slot.may_overwrite && plan_.values[value].last_use == id && fills_slot &&
        tape_.node(donation.input).is_dense() && tape_.node(donation.input).has_aligned_storage &&
        std::none_of(chosen.begin(), chosen.end(), conflicts)) {
      chosen.push_back(donation);
    }
  }
  return chosen;
}

bool Stager::outlives_stage(EntryId value) const {
  return plan_.values[value].is_kept || plan_.values[value].last_use >= end_ || is_checking();
}

void Stager::lay_out_arena() {
  Arena arena;
  for (Slot& slot : slots_) {
    if (slot.is_input) continue;
    slot.is_cold = plan_.steps[first_].device == cpu && is_cold(slot);
    slot.is_temporary = !outlives_stage(slot.value);
    if (!slot.is_temporary) continue;
    const StepId last = plan_.values[slot.value].last_use;
    slot.copy.offset =
        arena.add(slot.size_bytes, slot.first_step, std::max(last, plan_.steps[last].last_of_run));
  }
  arena_bytes_ = arena.size_bytes();
}

void Stager::allocate_slots(const Device& device) {
  for (Slot& slot : slots_) {
    if (slot.is_input || slot.is_temporary) continue;
    slot.copy.buffer = allocate(
        device, {slot.size_bytes, Ordering::QueueOrdered, label_of(tape_.node(slot.value))});
  }
  Buffer arena;
  for (Slot& slot : slots_) {
    if (!slot.is_temporary) continue;
    if (!arena)
      arena = allocate(device, {arena_bytes_, Ordering::QueueOrdered, {"temporary arrays"}});
    slot.copy.buffer = arena;  // Each has a handle of its own, by which an `Excerpt` knows it.
  }
  for (const EntryId value : placed_) {
    const Slot& slot = slots_[slot_of_[value]];
    const Storage::Copy& copy = slot.copy;
    const bool is_settled =
        tape_[value].kind == Kind::Input && !slot.has_changed_hands && !copy.ready.submission();
    places_[value] = {&copy.buffer,    copy.offset, copy.offset,
                      slot.size_bytes, is_settled,  slot.is_cold};
  }
}

bool Stager::is_cold(const Slot& slot) {
  if (slot.size_bytes < fewest_cold_bytes || plan_.values[slot.value].last_use != slot.first_step)
    return false;
  if (!writes_much_) {
    std::size_t total_bytes = 0;
    for (std::size_t id = first_; id < plan_.steps.size(); ++id) {
      for (const EntryId value : plan_.steps[id].writes)
        total_bytes += tape_.node(value).size_bytes();
    }
    writes_much_ = outgrows_caches(total_bytes);
  }
  return *writes_much_;
}

void Stager::clear_stage() {
  for (const EntryId value : placed_) slot_of_[value] = none;
  placed_.clear();
  slots_.clear();
  brought_.clear();
}

}  // namespace ferrule::detail
