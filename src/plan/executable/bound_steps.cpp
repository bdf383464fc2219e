#include "plan/executable/bound_steps.h"

#include <algorithm>
#include <unordered_map>

#include "base/counters.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

bool is_donated(const Binding& binding, Donation donation) {
  return binding.places[donation.output].buffer == binding.places[donation.input].buffer;
}

/// A repeat is computed from its original.
std::span<const EntryId> sources_of(const Tape& tape, const Plan& plan, EntryId id) {
  return plan.original_of[id] != id ? std::span(&plan.original_of[id], 1) : tape.inputs(id);
}

}  // namespace

BoundSteps::BoundSteps(const Tape& tape, const Plan& plan)
    : tape_(tape),
      plan_(plan),
      changed_at_(plan.steps.size()),

      viewers_(tape.size()),
      numbers_(tape.size()) {
  for (StepId step = 0; step < std::ssize(plan.steps); ++step) {
    for (const auto [entry, is_read] : survey(step, step + 1))
      viewers_[entry].push_back({step, is_read});
  }
}

std::vector<BoundSteps::Seen> BoundSteps::survey(StepId first, StepId end) {
  std::vector<Seen> seen;
  const auto add = [&](EntryId id, bool is_read) {
    if (numbers_[id] < std::ssize(seen) && seen[numbers_[id]].entry == id) return;
    numbers_[id] = static_cast<std::int32_t>(seen.size());
    seen.push_back({id, is_read || tape_[id].kind == Kind::Input});
  };
  const std::span<const Step> steps = std::span(plan_.steps).subspan(first, end - first);
  for (const Step& step : steps) {
    add(step.root, false);
    for (const EntryId value : step.writes) add(value, false);
  }
  for (const Step& step : steps) {
    for (const EntryId value : step.reads) add(value, !plan_.values[value].is_inlined);
  }
  // NOLINTNEXTLINE(modernize-loop-convert): it grows.
  for (std::size_t i = 0; i < seen.size(); ++i) {
    if (seen[i].is_read) continue;
    for (const EntryId source : sources_of(tape_, plan_, seen[i].entry)) add(source, false);
  }
  return seen;
}

void BoundSteps::note_change(EntryId entry, bool of_layout) {
  for (const auto& [step, is_read] : viewers_[entry]) {
    if (of_layout || !is_read) changed_at_[step] = now_;
  }
}

std::vector<bool> BoundSteps::surroundings(std::span<const EntryId> entries) {
  std::vector<bool> is_near(tape_.size());
  std::vector<bool> is_surveyed(plan_.steps.size());
  for (const EntryId entry : entries) {
    is_near[entry] = true;
    for (const auto& [step, is_read] : viewers_[entry]) {
      if (is_surveyed[step]) continue;
      is_surveyed[step] = true;
      for (const Seen seen : survey(step, step + 1)) is_near[seen.entry] = true;
    }
  }
  return is_near;
}

BoundSteps::Stage BoundSteps::make_stage(StepId first, StepId end) {
  Stage stage;
  stage.end = end;
  std::unordered_map<EntryId, std::int32_t> numbers;
  for (StepId id = first; id < end; ++id) {
    const Step& step = plan_.steps[id];
    if (id == first || step.link == Step::Link::None) stage.parts.push_back({id, id});
    Part& part = stage.parts.back();
    ++part.end;
    part.is_repeatable &= tape_[step.root].kind != Kind::Custom;
    const auto add_operand = [&](EntryId value) {
      const auto [found, is_new] = numbers.emplace(value, stage.values.size());
      if (is_new) stage.values.push_back(value);
      if (is_new || std::ranges::count(part.operands, found->second) == 0)
        part.operands.push_back(found->second);
    };
    std::ranges::for_each(step.reads, add_operand);
    std::ranges::for_each(step.writes, add_operand);
    for (const auto [output, input] : step.donations)
      part.donations.push_back({output, plan_.value_of[input]});
  }
  for (Part& part : stage.parts) {
    part.seen = survey(part.first, part.end);
    part.twins = &twins_of(part);
    ++part.twins->count;
  }
  stage.places.resize(stage.values.size());
  return stage;
}

/// Right after the part's survey.
BoundSteps::Twins& BoundSteps::twins_of(const Part& part) {
  std::vector<std::int32_t> graph;
  const auto add = [&](auto... numbers) {
    (graph.push_back(static_cast<std::int32_t>(numbers)), ...);
  };
  const auto add_all = [&](std::span<const EntryId> entries) {
    add(entries.size());
    for (const EntryId entry : entries) add(numbers_[entry]);
  };
  for (const auto [entry, is_read] : part.seen) {
    const Node& node = tape_.node(entry);
    add(is_read, node.dtype, node.shape.size());
    if (is_read) continue;
    add(tape_.op_word(entry), plan_.original_of[entry] == entry);
    add_all(sources_of(tape_, plan_, entry));
  }
  for (const Step& step : std::span(plan_.steps).subspan(part.first, part.end - part.first)) {
    add_all(step.reads);
    add_all(step.writes);
  }
  for (const auto [output, input] : part.donations) add(numbers_[output], numbers_[input]);
  return twins_[std::move(graph)];
}

void BoundSteps::encode(const Binding& binding, StepId first, StepId end) {
  Stage& stage = stages_[first];
  if (stage.end != end) stage = make_stage(first, end);
  ++stages_encoded_;
  const bool have_places_changed = bind_values(binding, stage);
  try {
    for (Part& part : stage.parts) encode_part(binding, stage, part, have_places_changed);
  } catch (...) {
    stages_.erase(first);  // Some parts have not seen the new places.
    throw;
  }
}

/// Whether any place is not as it was.
bool BoundSteps::bind_values(const Binding& binding, Stage& stage) {
  Recording& recording = binding.encoder.recording();
  const Queue& queue = *binding.encoder.device().state().queue;
  bases_.resize(std::max(bases_.size(), stage.values.size() + 1));
  bool has_changed = false;
  for (std::size_t i = 0; i < stage.values.size(); ++i) {
    const Location& location = binding.places[stage.values[i]];
    bind_buffer(recording, queue, location.read(), bases_[i]);
    const Place place{location.reach_bytes,
                      static_cast<std::uint8_t>(address_of(*location.buffer, location.offset)),
                      location.is_settled, location.is_cold};
    has_changed |= std::exchange(stage.places[i], place) != place;
  }
  return has_changed;
}

bool BoundSteps::suits(const Recorded& recorded, const Binding& binding, const Stage& stage,
                       const Part& part) const {
  const auto place_of = [&](std::int32_t value) { return stage.places[value]; };
  const auto is_made = [&](Donation donation) { return is_donated(binding, donation); };
  return std::ranges::equal(recorded.places, part.operands, {}, {}, place_of) &&
         std::ranges::equal(recorded.donations, part.donations, {}, {}, is_made);
}

void BoundSteps::encode_part(const Binding& binding, const Stage& stage, Part& part,
                             bool have_places_changed) {
  if (!part.is_repeatable) return encode_steps(binding, part.first, part.end);
  const std::uint64_t changed_at =
      *std::max_element(changed_at_.begin() + part.first, changed_at_.begin() + part.end);
  if (changed_at > part.recorded_at || !part.recorded ||
      ((have_places_changed || !part.donations.empty()) &&
       !suits(*part.recorded, binding, stage, part))) {
    // What has just changed will change again.
    if (changed_at == now_ && part.twins->count == 1)
      return encode_steps(binding, part.first, part.end);
    signature_.clear();
    for (const auto [entry, is_read] : part.seen)
      append_signature(tape_.node(entry), is_read ? Kind::Input : tape_[entry].kind, signature_);
    const std::shared_ptr<const Recorded>& latest = part.twins->latest;
    if (!latest || latest->signature != signature_ || !suits(*latest, binding, stage, part))
      return bind_and_keep(binding, stage, part);
    part.recorded = latest;
    part.recorded_at = now_;
  }
  const Recorded& recorded = *part.recorded;
  Recording& recording = binding.encoder.recording();
  recorded.excerpt.append_to(recording, operands_of(binding.encoder, part, recorded.scratch_bytes));
  // One reference keeps all of its kernels.
  if (std::exchange(recorded.held_by, stages_encoded_) != stages_encoded_)
    recording.kernels.emplace_back(part.recorded, nullptr);
  if (recorded.update_copies != 0) update_copies.add(recorded.update_copies);
}

Excerpt::Operands BoundSteps::operands_of(Encoder& encoder, const Part& part,
                                          std::size_t scratch_bytes) {
  operands_.clear();
  for (const std::int32_t value : part.operands) operands_.push_back(&bases_[value]);
  if (scratch_bytes != 0) {
    bind_buffer(encoder.recording(), *encoder.device().state().queue,
                encoder.scratch(scratch_bytes).write(), bases_.back());
    operands_.push_back(&bases_.back());
  }
  return operands_;
}

void BoundSteps::bind_and_keep(const Binding& binding, const Stage& stage, Part& part) {
  Encoder& encoder = binding.encoder;
  const Excerpt::Mark start(encoder.recording());
  const std::uint64_t copies_before = update_copies.value();
  encoder.demands = {};
  encode_steps(binding, part.first, part.end);
  const Encoder::Demands demands = encoder.demands;
  std::optional<Excerpt> excerpt;
  // A second request may have replaced the scratch space.
  if (demands.is_repeatable && demands.scratch_requests <= 1) {
    excerpt = Excerpt::take(encoder.recording(), start,
                            operands_of(encoder, part, demands.scratch_bytes));
  }
  part.is_repeatable = excerpt.has_value();
  if (!excerpt) return;
  Recorded recorded{std::move(*excerpt),
                    {},
                    {},
                    signature_,
                    demands.scratch_bytes,
                    update_copies.value() - copies_before};
  for (const std::int32_t value : part.operands) recorded.places.push_back(stage.places[value]);
  for (const Donation donation : part.donations)
    recorded.donations.push_back(is_donated(binding, donation));
  part.twins->latest = part.recorded = std::make_shared<const Recorded>(std::move(recorded));
  part.recorded_at = now_;
}

}  // namespace ferrule::detail
