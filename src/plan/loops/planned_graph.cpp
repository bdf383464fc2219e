#include "plan/loops/planned_graph.h"

#include <algorithm>

#include "kernels/kernel_set.h"
#include "ops/remaking.h"
#include "plan/eval.h"
#include "plan/execute/binding.h"
#include "plan/index_checks.h"
#include "plan/plan_cache.h"
#include "plan/schedule/arena.h"

namespace ferrule::detail {
namespace {

Arrays stand_ins(const TracedGraph& graph, std::span<const InputLayout> layouts, DeviceId device) {
  Arrays inputs;
  for (const auto& [shape, dtype] : graph.inputs) {
    const InputLayout& layout = layouts[inputs.size()];
    Node& node =
        *inputs.emplace_back(new_input(std::make_shared<Storage>(), dtype, shape, device)).node();
    node.set_layout({layout.strides, 0});
    node.has_aligned_storage = layout.is_aligned;
  }
  return inputs;
}

/// An output that is a part of another array, or repeats one, is a copy, which may fuse.
Arrays own_outputs(const TracedGraph& graph, const Arrays& inputs, DeviceId device) {
  Arrays outputs = run(graph, inputs, {});
  std::vector<const Node*> bases;
  for (Array& output : outputs) {
    if (output.size() == 0) continue;
    const Node* base = output.node();
    while (is_view(base->kind) && base->kind != Kind::Output) base = base->inputs.front().node();
    if (!output.node()->is_dense() || base->kind == Kind::Input ||
        base->size_bytes() != output.nbytes() || std::ranges::count(bases, base) != 0)
      output = make_map(MapOp::Cast, output.dtype(), output.shape(), {&output, 1}, device);
    bases.push_back(base);
  }
  return outputs;
}

}  // namespace

GraphTape::GraphTape(const TracedGraph& graph, std::span<const InputLayout> layouts,
                     DeviceId device)
    : inputs_(stand_ins(graph, layouts, device)),
      outputs_(own_outputs(graph, inputs_, device)),
      tape_(outputs_, current_fusion()) {}

EntryId GraphTape::entry_of(const Array& a) const {
  const EntryId id = a.node()->entry;
  return a.size() != 0 && id < tape_.size() && &tape_.node(id) == a.node() ? id : no_entry;
}

PlannedGraph::PlannedGraph(const TracedGraph& graph, std::span<const InputLayout> layouts,
                           DeviceId device, std::size_t state_count, bool has_aligned_outputs)
    : graph_(graph, layouts, device),
      plan_(find_or_make_plan(graph_.tape())),
      state_count_(state_count),
      output_of_(graph_.tape().size(), none),
      slot_of_(graph_.tape().size(), none) {
  const Tape& tape = graph_.tape();
  bool writes_directly = true;
  for (EntryId id = 0; id < tape.size() && !has_aligned_outputs; ++id)
    writes_directly &= tape[id].kind != Kind::Composite && tape[id].kind != Kind::Alias;
  for (std::size_t i = 0; i < graph_.outputs().size() && writes_directly; ++i) {
    const EntryId value = value_of_output(i);
    if (value != no_entry && tape[value].kind != Kind::Input && output_of_[value] == none &&
        tape.node(value).size_bytes() == graph_.outputs()[i].nbytes())
      output_of_[value] = static_cast<int>(i);
  }
  assign_slots();
}

EntryId PlannedGraph::value_of_output(std::size_t output) const {
  const EntryId entry = graph_.entry_of(graph_.outputs()[output]);
  return entry != no_entry ? plan_->value_of[entry] : no_entry;
}

bool PlannedGraph::can_donate(StepId id, const Donation& donation) const {
  const Tape& tape = graph_.tape();
  const EntryId value = plan_->value_of[donation.input];
  return plan_->values[value].last_use == id && !plan_->values[value].is_kept &&
         tape.node(value).size_bytes() == tape.node(donation.output).size_bytes() &&
         tape.node(donation.input).is_dense();
}

void PlannedGraph::add_value(StepId id, EntryId value) {
  const Tape& tape = graph_.tape();
  const int output = output_of_[value];
  const Kind kind = tape[value].kind;
  const EntryId own_state = output != none && static_cast<std::size_t>(output) < state_count_
                                ? graph_.entry_of(graph_.inputs()[output])
                                : no_entry;
  Slot slot{id, id, tape.node(value).size_bytes()};
  for (const Donation& donation : plan_->steps[id].donations) {
    if (donation.output != value || !can_donate(id, donation)) continue;
    const EntryId donor = plan_->value_of[donation.input];
    if (tape[donor].kind == Kind::Input) {
      if (slot.donor == no_entry || donor == own_state) slot.donor = donor;
      // An output that began early could not take the place of its state.
    } else if (slot_of_[donor] != none && slot_of_[value] == none &&
               (output == none || kind == Kind::SliceUpdate || kind == Kind::Scatter) &&
               slots_[slot_of_[donor]].last == id) {
      slot_of_[value] = slot_of_[donor];
    }
  }
  if (slot_of_[value] == none) {
    slot_of_[value] = static_cast<int>(slots_.size());
    slots_.push_back(slot);
  }
  const ValuePlan& use = plan_->values[value];
  Slot& own = slots_[slot_of_[value]];
  own.output = output;
  // One past its step, if that is all, so that no other result of the step takes the slot again.
  own.last =
      use.is_kept ? static_cast<StepId>(plan_->steps.size()) : std::max(use.last_use, id + 1);
}

void PlannedGraph::assign_slots() {
  const std::vector<Step>& steps = plan_->steps;
  for (StepId id = 0; id < std::ssize(steps); ++id) {
    for (const EntryId value : steps[id].writes) add_value(id, value);
  }
  Arena arena;
  for (Slot& slot : slots_) {
    if (slot.output != none) continue;
    const bool ends = slot.last < std::ssize(steps);
    slot.offset = arena.add(slot.size_bytes, slot.first,
                            ends ? std::max(slot.last, steps[slot.last].last_of_run) : slot.last);
  }
  temporary_bytes_ = arena.size_bytes();
}

bool PlannedGraph::works_in_place(std::size_t state) const {
  const EntryId input = graph_.entry_of(graph_.inputs()[state]);
  const EntryId value = value_of_output(state);
  if (input == no_entry || value == no_entry) return true;
  for (std::size_t i = 0; i < graph_.outputs().size(); ++i) {
    if (value_of_output(i) == input) return false;
  }
  if (output_of_[value] != static_cast<int>(state)) return true;  // It is copied at the end.
  const Slot& slot = slots_[slot_of_[value]];
  const StepId last_use = plan_->values[input].last_use;
  return slot.donor == input || last_use < 0 ||
         std::max(last_use, plan_->steps[last_use].last_of_run) < slot.first;
}

void PlannedGraph::encode(RoutineEncoder& encoder, std::span<const Location> inputs,
                          std::span<const Location> outputs, const Location& faults) const {
  const Tape& tape = graph_.tape();
  std::vector<Location> places(tape.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (const EntryId id = graph_.entry_of(graph_.inputs()[i]); id != no_entry)
      places[id] = inputs[i];
  }
  const Location temporaries = encoder.reserve(temporary_bytes_);
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (slot_of_[id] != none) {
      const Slot& slot = slots_[slot_of_[id]];
      const std::size_t offset = temporaries.offset + slot.offset;
      places[id] = slot.output != none
                       ? outputs[slot.output]
                       : Location{temporaries.buffer, offset, offset, slot.size_bytes};
    } else if (tape[id].kind == Kind::Input && places[id].buffer == nullptr) {
      if (tape.node(id).size != 0) throw NotRelocatable{};  // A decomposition has brought data.
      places[id] = temporaries;
    }
  }
  const DeviceId device = encoder.device().id();
  if (std::ranges::any_of(plan_->steps, [&](const Step& step) { return step.device != device; }))
    throw NotRelocatable{};
  IndexChecks checks(tape, faults);
  encode_steps({tape, *plan_, kernels_for(device), encoder, places,
                faults.buffer != nullptr ? &checks : nullptr},
               0, static_cast<StepId>(plan_->steps.size()));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const EntryId value = value_of_output(i);
    if (value != no_entry && output_of_[value] != static_cast<int>(i))
      encoder.copy(places[value], outputs[i], graph_.outputs()[i].nbytes());
  }
}

}  // namespace ferrule::detail
