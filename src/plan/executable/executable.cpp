#include "plan/executable/executable.h"

#include <algorithm>

#include "base/counters.h"
#include "ferrule/error.h"
#include "plan/index_checks.h"

namespace ferrule::detail {
namespace {

/// Where an entry's node has its inputs: an Output's is the Custom, not the Result.
EntryId node_input(const Tape& tape, EntryId id, EntryId input) {
  return tape[id].kind == Kind::Output ? tape.inputs(input).front() : input;
}

Arrays inputs_among(const Arrays& nodes, const Tape& tape, EntryId id) {
  Arrays inputs;
  for (const EntryId input : tape.inputs(id)) inputs.push_back(nodes[node_input(tape, id, input)]);
  return inputs;
}

void copy_layout(const Node& from, Node& to) {
  to.shape = from.shape;
  to.size = from.size;
  to.layout = from.layout;
  to.contiguous = from.contiguous;
  to.has_aligned_storage = from.has_aligned_storage;
  to.viewed_bytes = from.viewed_bytes;
}

bool have_same_layout(const Node& a, const Node& b) {
  return a.shape == b.shape && a.layout.offset == b.layout.offset &&
         a.layout.strides == b.layout.strides && a.has_aligned_storage == b.has_aligned_storage;
}

Array input_like(const Node& node, std::shared_ptr<Storage> storage) {
  Array input = new_input(std::move(storage), node.dtype, node.shape, node.device);
  copy_layout(node, *input.node());
  return input;
}

/// They have no storage.
Arrays shadow_nodes(const Tape& tape) {
  Arrays clones;
  clones.reserve(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    const Node& node = tape.node(id);
    if (tape[id].kind == Kind::Input) {
      clones.push_back(input_like(node, nullptr));
    } else if (tape[id].kind == Kind::Result) {
      const EntryId custom = tape.inputs(id).front();
      clones.push_back(clones[custom].node()->as<CustomAttributes>().results[id - custom - 1]);
    } else {
      clones.push_back(clone_of(node, inputs_among(clones, tape, id)));
      clones.back().node()->viewed_bytes = node.viewed_bytes;
    }
  }
  return clones;
}

}  // namespace

Executable::Executable(Origins origins, const Tape& tape, const FittedPlan& fitted)
    : origins_(std::move(origins)),
      shadow_(tape, shadow_nodes(tape)),
      plan_(fitted.plan),
      declined_(find_matches(tape)),
      steps_(shadow_, *plan_),
      shapes_stages_(tape.size()),
      measured_bytes_(fitted.measured_bytes),
      owns_storage_(tape.size()) {
  for (EntryId id = 0; id < size(); ++id) {
    if (tape[id].kind == Kind::Input) {
      inputs_.push_back(id);
    } else if (tape[id].is_held && origins_.source_of[id] != no_entry) {
      held_.push_back(origins_.source_of[id]);
    }
    checks_indices_ |= has_index_check(tape, id);
    if (tape[id].kind == Kind::Custom && origins_.source_of[id] != no_entry) customs_.push_back(id);
  }
  for (const Step& step : plan_->steps) {
    for (const EntryId value : step.writes) shapes_stages_[value] = true;
    for (const Donation& donation : step.donations) shapes_stages_[donation.input] = true;
  }
  for (StepId step = 0; step < std::ssize(plan_->steps); ++step) {
    for (const EntryId id : plan_->steps[step].releases) {
      const std::vector<EntryId>& aliases = plan_->values[plan_->value_of[id]].aliases;
      if (tape[id].kind == Kind::Input || shapes_stages_[id] ||
          std::ranges::count(aliases, id) != 0)
        releases_.emplace_back(step, id);
    }
  }
  borrowed_.resize(inputs_.size());
  clear();
}

bool Executable::is_obsolete() const {
  return std::ranges::any_of(origins_.graphs, [](const auto& graph) { return graph.expired(); });
}

std::optional<std::size_t> Executable::compare(const Tape& source) {
  if (!origins_.signature.compare(source, origins_.is_fixed, changed_)) return std::nullopt;
  return changed_.size();
}

bool Executable::run(const Tape& source, Commit mode) {
  source_ = &source;
  const bool was_verified = is_verified_;
  apply_changes();
  borrow();
  try {
    is_verified_ = is_verified_ || is_still_planned(was_verified);
    if (is_verified_ && !need_) need_.emplace(shadow_, *plan_);
  } catch (...) {
    give_back();
    throw;
  }
  const bool is_sure = is_verified_ && need_->surely_fits(shadow_, inputs_);
  if (!is_sure &&
      !(is_verified_ && measured_bytes_ && need_->has_room(shadow_, inputs_, *measured_bytes_))) {
    give_back();
    return false;
  }
  try {
    run_shadow(mode);
  } catch (const OutOfMemory&) {
    if (is_sure) throw;
    throw NeedsFitting{};  // An input may not have been donated as it was then.
  }
  return true;
}

void Executable::run_shadow(Commit mode) {
  const Tape& source = *source_;
  plan_hits.add();
  executable_hits.add();
  for (const EntryId id : origins_.unused_inputs) {
    if (!source[id].is_held) source.node(id).storage.reset();
  }
  for (const EntryId id : origins_.inlined_calls) {
    source.node(id).inputs.clear();
    source.node(id).is_replaced = true;
  }
  try {
    run_plan(shadow_, *plan_, mode, this);
  } catch (...) {
    restore_graph();
    clear();
    throw;
  }
  // What is made from nothing stays unevaluated, and a rule may have found that it is.
  const auto is_left = [&](EntryId id) {
    return !source.node(id).is_evaluated() && source[id].kind != Kind::Constant;
  };
  if (std::ranges::any_of(held_, is_left)) restore_graph();
  clear();
}

void Executable::apply_changes() {
  steps_.begin_run();
  for (const EntryId id : changed_) {
    origins_.signature.update(*source_, id);
    const Node& from = source_->node(id);
    const EntryId own = origins_.shadow_of[id];
    Node& to = shadow_.node(own);
    const bool has_moved = !have_same_layout(from, to);
    if (has_moved) copy_layout(from, to);
    if (to.kind == from.kind && to.kind != Kind::Input) to.attributes = from.attributes;
    steps_.note_change(own, has_moved);
    if ((has_moved && shapes_stages_[own]) || to.kind == Kind::Custom) {
      stages.layouts.clear();
      need_.reset();
      measured_bytes_.reset();
    }
    is_verified_ = false;
  }
}

/// Only what is near a change can have another answer than it had.
bool Executable::is_still_planned(bool was_verified) {
  const auto holds = [&](const Guard& guard) { return guard.evaluate(shadow_) == guard.expected; };
  if (!was_verified)
    return std::ranges::all_of(plan_->guards, holds) && !would_replace(shadow_, declined_);
  if (questions_.changed != changed_) {
    std::vector<EntryId> own;
    own.reserve(changed_.size());
    for (const EntryId id : changed_) own.push_back(origins_.shadow_of[id]);
    const std::vector<bool> is_near = steps_.surroundings(own);
    questions_ = {changed_, {}, {}};
    for (const Guard& guard : plan_->guards) {
      if (is_near[guard.entry] || (guard.other != no_entry && is_near[guard.other]))
        questions_.guards.push_back(&guard);
    }
    std::ranges::copy_if(declined_, std::back_inserter(questions_.matches),
                         [&](const RuleMatch& match) { return is_near[match.id]; });
  }
  return std::ranges::all_of(questions_.guards,
                             [&](const Guard* guard) { return holds(*guard); }) &&
         !would_replace(shadow_, questions_.matches);
}

/// An input that nothing else holds gives its storage up, so that it can be donated or freed. That
/// of any other is only pointed to, and means nothing between runs.
void Executable::borrow() {
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const EntryId id = inputs_[i];
    const Tape::Entry& origin = (*source_)[origins_.source_of[id]];
    std::shared_ptr<Storage>& storage = origin.array.node()->storage;
    const Storage* const earlier =
        std::exchange(borrowed_[i], origin.is_held ? storage.get() : nullptr);
    if (origin.is_held && earlier == storage.get()) continue;
    if (origin.is_held != shadow_[id].is_held) stages.layouts.clear();
    shadow_.set_held(id, origin.is_held);
    owns_storage_[id] = origin.is_held ? 0 : 1;
    shadow_.node(id).storage =
        origin.is_held ? std::shared_ptr<Storage>(std::shared_ptr<void>(), storage.get())
                       : std::move(storage);
  }
  for (const EntryId id : customs_)
    shadow_.node(id).attributes = source_->node(origins_.source_of[id]).attributes;
}

void Executable::give_back() {
  for (const EntryId id : inputs_) {
    const EntryId origin = origins_.source_of[id];
    if (!(*source_)[origin].is_held)
      source_->node(origin).storage = std::move(shadow_.node(id).storage);
  }
  clear();
}

void Executable::clear() {
  release(static_cast<StepId>(plan_->steps.size()));
  released_ = 0;
  for (const EntryId id : customs_) shadow_.node(id).attributes = {};
}

/// The source's node for an entry of the shadow; null unless there is one and it is held.
const Array* Executable::held_node(EntryId id) const {
  const EntryId origin = origins_.source_of[id];
  return origin != no_entry && (*source_)[origin].is_held ? &(*source_)[origin].array : nullptr;
}

/// Null if the entry's value has not been computed, or is gone.
std::shared_ptr<Storage> Executable::storage_of(EntryId id) const {
  const EntryId value = plan_->value_of[id];
  const bool is_borrowed = shadow_[value].kind == Kind::Input && shadow_[value].is_held;
  return (is_borrowed ? *held_node(value)->node() : shadow_.node(value)).storage;
}

/// Gives each held node that has no value yet the part of the shadow that has not run.
void Executable::restore_graph() {
  std::vector<bool> is_needed(size());
  for (EntryId id = size(); id-- > 0;) {
    const Array* held = held_node(id);
    if (held != nullptr) is_needed[id] = true;
    if (!is_needed[id] || (held != nullptr && held->is_evaluated()) || storage_of(id)) continue;
    for (const EntryId input : shadow_.inputs(id)) is_needed[node_input(shadow_, id, input)] = true;
  }

  Arrays nodes(size(), Array(nullptr));
  for (EntryId id = 0; id < size(); ++id) {
    if (!is_needed[id] || shadow_[id].kind == Kind::Result) continue;
    const Array* held = held_node(id);
    const Node& node = shadow_.node(id);
    if (held == nullptr) {
      nodes[id] = storage_of(id) ? input_like(node, storage_of(id))
                                 : clone_of(node, inputs_among(nodes, shadow_, id));
      continue;
    }
    nodes[id] = *held;
    if (held->is_evaluated()) continue;
    if (storage_of(id)) {
      held->node()->set_evaluated(storage_of(id));
    } else {
      const Arrays inputs = inputs_among(nodes, shadow_, id);
      held->node()->inputs = {inputs.begin(), inputs.end()};
      held->node()->is_replaced = node.kind == Kind::Replaced;
    }
  }
}

void Executable::encode(const Binding& binding, StepId first, StepId end) {
  steps_.encode(binding, first, end);
}

void Executable::set_evaluated(EntryId id, std::shared_ptr<Storage> storage) {
  if (storage && storage.use_count() == 0) storage = storage_of(id);  // A view of a borrowed input.
  if (const Array* held = held_node(id)) held->node()->set_evaluated(storage);
  owns_storage_[id] = storage ? 1 : 0;
  shadow_.node(id).storage = std::move(storage);
}

void Executable::release(StepId end) {
  for (; released_ < releases_.size() && releases_[released_].first < end; ++released_) {
    const EntryId id = releases_[released_].second;
    if (std::exchange(owns_storage_[id], 0) != 0) shadow_.node(id).storage.reset();
  }
}

bool Executable::has_index_checks() const {
  return checks_indices_ || !customs_.empty() || std::ranges::any_of(inputs_, [&](EntryId id) {
           return shadow_.node(id).storage->index_check != nullptr;
         });
}

}  // namespace ferrule::detail
