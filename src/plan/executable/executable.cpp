#include "plan/executable/executable.h"

#include <algorithm>
#include <cstring>

#include "base/counters.h"
#include "base/prefetch.h"
#include "ferrule/error.h"
#include "plan/index_checks.h"
#include "plan/offload/partial_fetch.h"
#include "runtime/device_state.h"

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

std::size_t limit_of(const Plan& plan) {
  return Device::get(plan.steps.back().device).state().allocator.limit();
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
      measured_limit_(limit_of(*plan_)),
      ample_bytes_(fitted.ample_bytes),
      is_audited_(origins_.is_fixed.size(), origins_.has_applied_rules ? 0 : 1),
      owns_storage_(tape.size()) {
  for (EntryId id = 0; id < size(); ++id) {
    if (tape[id].kind == Kind::Input) {
      inputs_.push_back(id);
      if (origins_.source_of[id] != no_entry) loans_.push_back({id, origins_.source_of[id]});
    } else if (tape[id].is_held && origins_.source_of[id] != no_entry) {
      held_.push_back(origins_.source_of[id]);
    }
    if (tape[id].kind == Kind::Custom || has_index_check(tape, id)) checked_.push_back(id);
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
  clear();
}

bool Executable::is_obsolete() const {
  return std::ranges::any_of(origins_.graphs, [](const auto& graph) { return graph.expired(); });
}

std::optional<std::size_t> Executable::compare(const SourceGraph& source) {
  awaits_audit_ = false;
  if (!origins_.signature.compare(source, origins_.is_fixed, changed_)) return std::nullopt;
  return changed_.size();
}

std::optional<std::size_t> Executable::match(const Skeleton& skeleton,
                                             std::span<const Array> targets, SourceGraph& source) {
  if (!skeleton.match(targets, origins_.signature, source, changed_) ||
      std::ranges::any_of(changed_, [&](EntryId id) { return origins_.is_fixed[id] != 0; }))
    return std::nullopt;
  return changed_.size();
}

bool Executable::run(const SourceGraph& source, Commit mode) {
  source_ = &source;
  const std::optional<Arrays> gathered = gather_scalars();
  if (!gathered) return false;
  const bool was_verified = is_verified_;
  apply_changes();
  borrow(*gathered);
  try {
    if (shadow_.spills() && may_fetch_in_parts(shadow_)) {
      give_back();
      return false;
    }
    is_verified_ = is_verified_ || is_still_planned(was_verified);
    if (is_verified_ && !need_) need_.emplace(shadow_, *plan_);
  } catch (...) {
    give_back();
    throw;
  }
  for (const EntryId id : changed_) needs_audit_ |= std::exchange(is_audited_[id], 1) == 0;
  awaits_audit_ = is_verified_ && needs_audit_;
  const bool may_run = is_verified_ && !awaits_audit_;
  const bool is_sure = may_run && !ample_bytes_ &&
                       (need_->surely_fits(shadow_, inputs_) ||
                        (shadow_.spills() && need_->surely_streams(shadow_, *plan_)));
  if (!is_sure && !(may_run && has_measured_room())) {
    give_back();
    return false;
  }
  if (ample_bytes_) evals_fitted.add();
  try {
    run_shadow(mode);
  } catch (const OutOfMemory&) {
    if (is_sure) throw;
    throw NeedsFitting{};  // An input may not have been donated as it was then.
  }
  return true;
}

bool Executable::has_measured_room() const {
  if (!measured_bytes_) return false;
  if (shadow_.spills()) {
    const std::size_t limit = limit_of(*plan_);
    return ample_bytes_ ? limit == measured_limit_ : limit >= measured_limit_;
  }
  return need_->has_room(shadow_, inputs_, *measured_bytes_) &&
         !(ample_bytes_ && need_->has_room(shadow_, inputs_, *ample_bytes_));
}

bool Executable::passes_audit(const Tape& planned) {
  needs_audit_ = false;
  if (planned.size() != size()) return false;
  Words wanted;
  Words found;
  for (EntryId id = 0; id < size(); ++id) {
    const Kind kind = shadow_[id].kind;
    if (planned[id].kind != kind) return false;
    if (kind == Kind::Custom) continue;  // It has its attributes only while it runs.
    append_signature(planned.node(id), kind, wanted);
    append_signature(shadow_.node(id), kind, found);
  }
  return found == wanted;
}

void Executable::run_shadow(Commit mode) {
  const SourceGraph& source = *source_;
  plan_hits.add();
  executable_hits.add();
  for (const EntryId id : origins_.unused_inputs) {
    if (!source.is_held(id)) source.node(id).storage.reset();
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
    return !source.node(id).is_evaluated() && source.node(id).kind != Kind::Constant;
  };
  if (std::ranges::any_of(held_, is_left)) restore_graph();
  clear();
}

/// None if operands that shared a sequence no longer have the same values.
std::optional<Arrays> Executable::gather_scalars() const {
  Arrays sequences;
  for (const auto& [input, first_bytes, operands] : origins_.gathered) {
    const Node& model = shadow_.node(input);
    const std::size_t item_bytes = size_of(model.dtype);
    std::string shared;
    for (const std::vector<EntryId>& scalars : operands) {
      std::string bytes = first_bytes;
      for (std::size_t turn = 0; turn < scalars.size(); ++turn) {
        if (scalars[turn] == no_entry) continue;
        std::memcpy(&bytes[turn * item_bytes],
                    &source_->node(scalars[turn]).as<ConstantAttributes>().bits, item_bytes);
      }
      if (!shared.empty() && bytes != shared) return std::nullopt;
      shared = std::move(bytes);
    }
    sequences.push_back(Array::from_host(shared.data(), model.shape, model.dtype));
  }
  return sequences;
}

void Executable::apply_changes() {
  steps_.begin_run();
  for (const EntryId id : changed_) origins_.signature.update(*source_, id);
  std::erase_if(changed_, [&](EntryId id) { return origins_.shadow_of[id] == no_entry; });
  for (const EntryId id : changed_) prefetch_object(&shadow_.node(origins_.shadow_of[id]));
  for (const EntryId id : changed_) {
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
void Executable::borrow(const Arrays& gathered) {
  for (auto& [id, origin, last] : loans_) {
    const bool is_held = source_->is_held(origin);
    std::shared_ptr<Storage>& storage = source_->node(origin).storage;
    prefetch_object(storage.get());
    prefetch_object(&shadow_.node(id).storage);
    const Storage* const earlier = std::exchange(last, is_held ? storage.get() : nullptr);
    if (is_held && earlier == storage.get()) continue;
    if (is_held != shadow_[id].is_held) stages.layouts.clear();
    shadow_.set_held(id, is_held);
    owns_storage_[id] = is_held ? 0 : 1;
    shadow_.node(id).storage =
        is_held ? std::shared_ptr<Storage>(std::shared_ptr<void>(), storage.get())
                : std::move(storage);
  }
  for (std::size_t i = 0; i < gathered.size(); ++i) {
    const EntryId id = origins_.gathered[i].input;
    shadow_.set_held(id, false);
    owns_storage_[id] = 1;
    shadow_.node(id).storage = std::move(gathered[i].node()->storage);
  }
  for (const EntryId id : customs_)
    shadow_.node(id).attributes = source_->node(origins_.source_of[id]).attributes;
}

void Executable::give_back() {
  for (const auto& [id, origin, last] : loans_) {
    if (!source_->is_held(origin))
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
Node* Executable::held_node(EntryId id) const {
  const EntryId origin = origins_.source_of[id];
  return origin != no_entry && source_->is_held(origin) ? &source_->node(origin) : nullptr;
}

/// Null if the entry's value has not been computed, or is gone.
std::shared_ptr<Storage> Executable::storage_of(EntryId id) const {
  const EntryId value = plan_->value_of[id];
  const bool is_borrowed = shadow_[value].kind == Kind::Input && shadow_[value].is_held;
  return (is_borrowed ? *held_node(value) : shadow_.node(value)).storage;
}

/// Gives each held node that has no value yet the part of the shadow that has not run.
void Executable::restore_graph() {
  std::vector<bool> is_needed(size());
  for (EntryId id = size(); id-- > 0;) {
    const Node* held = held_node(id);
    if (held != nullptr) is_needed[id] = true;
    if (!is_needed[id] || (held != nullptr && held->is_evaluated()) || storage_of(id)) continue;
    for (const EntryId input : shadow_.inputs(id)) is_needed[node_input(shadow_, id, input)] = true;
  }

  Arrays nodes(size(), Array(nullptr));
  for (EntryId id = 0; id < size(); ++id) {
    if (!is_needed[id] || shadow_[id].kind == Kind::Result) continue;
    Node* held = held_node(id);
    const Node& node = shadow_.node(id);
    if (held == nullptr) {
      nodes[id] = storage_of(id) ? input_like(node, storage_of(id))
                                 : clone_of(node, inputs_among(nodes, shadow_, id));
      continue;
    }
    nodes[id] = held->share();
    if (held->is_evaluated()) continue;
    if (storage_of(id)) {
      held->set_evaluated(storage_of(id));
    } else {
      const Arrays inputs = inputs_among(nodes, shadow_, id);
      held->inputs = {inputs.begin(), inputs.end()};
      held->is_replaced = node.kind == Kind::Replaced;
    }
  }
}

void Executable::encode(const Binding& binding, StepId first, StepId end) {
  steps_.encode(binding, first, end);
}

void Executable::set_evaluated(EntryId id, std::shared_ptr<Storage> storage) {
  if (storage && storage.use_count() == 0) storage = storage_of(id);  // A view of a borrowed input.
  if (Node* held = held_node(id)) held->set_evaluated(storage);
  owns_storage_[id] = storage ? 1 : 0;
  shadow_.node(id).storage = std::move(storage);
}

void Executable::release(StepId end) {
  for (; released_ < releases_.size() && releases_[released_].first < end; ++released_) {
    const EntryId id = releases_[released_].second;
    if (std::exchange(owns_storage_[id], 0) != 0) shadow_.node(id).storage.reset();
  }
}

std::vector<EntryId> Executable::suspects_of_checks() const {
  std::vector<EntryId> suspects = checked_;
  std::ranges::copy_if(inputs_, std::back_inserter(suspects), [&](EntryId id) {
    return shadow_.node(id).storage->index_check != nullptr;
  });
  std::inplace_merge(suspects.begin(), suspects.begin() + std::ssize(checked_), suspects.end());
  return suspects;
}

}  // namespace ferrule::detail
