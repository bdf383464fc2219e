#include "plan/executable/bound_steps.h"

#include <algorithm>

#include "base/counters.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// No kernel gains from more.
constexpr Address widest_alignment = 256;

/// A repeat is computed from its original.
std::span<const EntryId> sources_of(const Tape& tape, const Plan& plan, EntryId id) {
  return plan.original_of[id] != id ? std::span(&plan.original_of[id], 1) : tape.inputs(id);
}

}  // namespace

BoundSteps::BoundSteps(const Tape& tape, const Plan& plan)
    : tape_(tape),
      plan_(plan),
      changed_at_(plan.steps.size()),
      parts_(plan.steps.size()),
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

BoundSteps::Part BoundSteps::make_part(StepId first, StepId end) {
  Part part;
  part.end = end;
  part.is_repeatable = true;
  part.seen = survey(first, end);
  std::vector<std::int32_t> graph;
  for (const auto [entry, is_read] : part.seen) {
    const Node& node = tape_.node(entry);
    graph.push_back(is_read ? -1 - static_cast<int>(node.dtype)
                            : static_cast<int>(tape_.op_word(entry)));
    graph.push_back(static_cast<int>(node.shape.size()));
    if (is_read) continue;
    graph.push_back(plan_.original_of[entry] != entry ? -1
                                                      : static_cast<int>(tape_[entry].input_count));
    for (const EntryId source : sources_of(tape_, plan_, entry)) graph.push_back(numbers_[source]);
  }
  std::vector<bool> is_operand(part.seen.size());
  const auto add_operands = [&](std::span<const EntryId> values) {
    graph.push_back(static_cast<int>(values.size()));
    for (const EntryId value : values) {
      graph.push_back(numbers_[value]);
      if (!is_operand[numbers_[value]]) part.operands.push_back(value);
      is_operand[numbers_[value]] = true;
    }
  };
  for (const Step& step : std::span(plan_.steps).subspan(first, end - first)) {
    part.is_repeatable &= tape_[step.root].kind != Kind::Custom;
    add_operands(step.reads);
    add_operands(step.writes);
    graph.push_back(static_cast<int>(step.donations.size()));
    for (const auto [output, input] : step.donations) {
      part.donations.push_back({output, plan_.value_of[input]});
      graph.insert(graph.end(), {numbers_[output], numbers_[plan_.value_of[input]]});
    }
  }
  part.twins = &twins_[std::move(graph)];
  ++part.twins->count;
  return part;
}

void BoundSteps::encode(const Binding& binding, StepId first, StepId end) {
  while (first < end) {
    StepId next = first + 1;
    while (next < end && plan_.steps[next].link != Step::Link::None) ++next;
    Part& part = parts_[first];
    if (part.end != next) part = make_part(first, next);
    encode_part(binding, first, part);
    first = next;
  }
}

void BoundSteps::encode_part(const Binding& binding, StepId first, Part& part) {
  if (!part.is_repeatable) return encode_steps(binding, first, part.end);
  const std::uint64_t changed_at =
      *std::max_element(changed_at_.begin() + first, changed_at_.begin() + part.end);
  describe_places(binding, part);
  if (!part.recorded || changed_at > part.recorded_at || part.recorded->places != places_) {
    const bool has_twins = part.twins->count > 1;
    // What has just changed will change again.
    if (changed_at == now_ && !has_twins) return encode_steps(binding, first, part.end);
    signature_.clear();
    for (const auto [entry, is_read] : part.seen)
      append_signature(tape_.node(entry), is_read ? Kind::Input : tape_[entry].kind, signature_);
    const std::shared_ptr<const Recorded>& latest = part.twins->latest;
    if (!latest || latest->signature != signature_ || latest->places != places_)
      return bind_and_keep(binding, first, part);
    part.recorded = latest;
    part.recorded_at = now_;
  }
  const Recorded& recorded = *part.recorded;
  Encoder& encoder = binding.encoder;
  recorded.excerpt->append_to(encoder.recording(), *encoder.device().state().queue,
                              operands_of(binding, part, recorded.scratch_bytes));
  if (recorded.update_copies != 0) update_copies.add(recorded.update_copies);
}

void BoundSteps::describe_places(const Binding& binding, const Part& part) {
  places_.clear();
  for (const EntryId value : part.operands) {
    const Location& place = binding.places[value];
    const Address misalignment = address_of(*place.buffer, place.offset) % widest_alignment;
    places_.push_back(static_cast<std::int64_t>(misalignment * 4) + place.is_settled * 2 +
                      place.is_cold);
    places_.push_back(static_cast<std::int64_t>(place.reach_bytes));
  }
  for (const auto [output, input] : part.donations)
    places_.push_back(binding.places[output].buffer == binding.places[input].buffer);
}

std::span<const Arg> BoundSteps::operands_of(const Binding& binding, const Part& part,
                                             std::size_t scratch_bytes) {
  args_.clear();
  for (const EntryId value : part.operands) args_.push_back(binding.places[value].read());
  if (scratch_bytes != 0) args_.push_back(binding.encoder.scratch(scratch_bytes).write());
  return args_;
}

void BoundSteps::bind_and_keep(const Binding& binding, StepId first, Part& part) {
  Encoder& encoder = binding.encoder;
  const Excerpt::Mark start(encoder.recording());
  const std::uint64_t copies_before = update_copies.value();
  encoder.demands = {};
  encode_steps(binding, first, part.end);
  const Encoder::Demands demands = encoder.demands;
  std::shared_ptr<const Excerpt> excerpt;
  // A second request may have replaced the scratch space.
  if (demands.is_repeatable && demands.scratch_requests <= 1) {
    excerpt = Excerpt::take(encoder.recording(), *encoder.device().state().queue, start,
                            operands_of(binding, part, demands.scratch_bytes));
  }
  part.is_repeatable = excerpt != nullptr;
  if (!excerpt) return;
  part.twins->latest = part.recorded = std::make_shared<const Recorded>(
      Recorded{std::move(excerpt), places_, signature_, demands.scratch_bytes,
               update_copies.value() - copies_before});
  part.recorded_at = now_;
}

}  // namespace ferrule::detail
