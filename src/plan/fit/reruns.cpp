// Giving the late readers of a value a clone of it. See Note [Rematerialization].
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/environment.h"
#include "plan/fit/clones.h"
#include "plan/fit/rematerialization.h"

namespace ferrule::detail {
namespace {

class Rewirer {
 public:
  explicit Rewirer(Round& round)
      : round_(round),
        tape_(round.tape),
        plan_(round.plan),
        latest_(tape_.size(), Array(nullptr)) {}

  void repeat(const Rematerialization::Rerun& rerun) {
    if (rerun.values.empty()) return;
    const Step& step = plan_.steps[rerun.step];
    const bool is_custom = tape_[step.root].kind == Kind::Custom;
    Nodes nodes = is_custom ? cone_of(step, {&step.root, 1}) : cone_of(step, rerun.values);
    for (auto& [id, node] : nodes) {
      if (!is_read(step, id)) {
        node = clone(id, nodes);
      } else if (node = latest(id, nodes); !is_scalar(tape_, id)) {
        // Or the planner would merge each clone with its original.
        node = make_mark(node, Mark::Barrier);
      }
    }
    for (const EntryId value : rerun.values) {
      latest_[value] = nodes.at(is_custom ? step.root : value);
      round_.inserted[rerun.before].push_back(latest_[value]);
    }
  }

  /// Makes a step that has yet to run read the latest clones.
  void redirect(const Step& step) {
    const auto is_cloned = [&](EntryId value) { return latest_[value].node() != nullptr; };
    if (std::ranges::none_of(step.reads, is_cloned)) return;
    const bool is_custom = tape_[step.root].kind == Kind::Custom;
    const std::span<const EntryId> own = is_custom ? std::span(&step.root, 1) : step.writes;
    Nodes nodes = cone_of(step, own);
    for (auto& [id, node] : nodes) {
      node = is_read(step, id) ? latest(id, nodes) : tape_[id].array;
      if (is_read(step, id) || !has_other_inputs(id, nodes)) continue;
      if (std::ranges::count(own, id) != 0) {
        tape_.node(id).inputs = inputs_among(id, nodes);
      } else {
        node = clone(id, nodes);  // An earlier step may compute it too.
      }
    }
  }

 private:
  /// What stands for each entry of a step, inputs first.
  using Nodes = std::map<EntryId, Array>;

  /// Whether the step finds it in memory, or takes it as it is.
  [[nodiscard]] bool is_read(const Step& step, EntryId id) const {
    return is_leaf(tape_, id) || std::ranges::count(step.reads, plan_.value_of[id]) != 0;
  }

  [[nodiscard]] bool is_end_of_cone(const Step& step, EntryId id) const {
    const Kind kind = tape_[id].kind;
    return is_leaf(tape_, id) || kind == Kind::Output || (!is_view(kind) && is_read(step, id));
  }

  [[nodiscard]] Nodes cone_of(const Step& step, std::span<const EntryId> roots) const {
    Nodes nodes;
    for (std::vector<EntryId> stack(roots.begin(), roots.end()); !stack.empty();) {
      const EntryId id = stack.back();
      stack.pop_back();
      if (!nodes.emplace(id, Array(nullptr)).second || is_end_of_cone(step, id)) continue;
      for (const EntryId input : tape_.inputs(id)) stack.push_back(plan_.original_of[input]);
    }
    return nodes;
  }

  [[nodiscard]] SmallVector<Array, 3> inputs_among(EntryId id, const Nodes& nodes) const {
    SmallVector<Array, 3> inputs;
    for (const EntryId input : tape_.inputs(id)) {
      const EntryId original = plan_.original_of[input];
      const Array& node = nodes.at(original);
      inputs.push_back(node.node() == &tape_.node(original) ? tape_[input].array : node);
    }
    return inputs;
  }

  [[nodiscard]] bool has_other_inputs(EntryId id, const Nodes& nodes) const {
    return std::ranges::any_of(tape_.inputs(id), [&](EntryId input) {
      const EntryId original = plan_.original_of[input];
      return nodes.at(original).node() != &tape_.node(original);
    });
  }

  [[nodiscard]] Array clone(EntryId id, const Nodes& nodes) const {
    return clone_node(tape_.node(id), inputs_among(id, nodes));
  }

  /// Of a value that is read, or a view of one.
  [[nodiscard]] Array latest(EntryId id, const Nodes& nodes) const {
    const Array& value = latest_[plan_.value_of[id]];
    if (is_leaf(tape_, id) || value.node() == nullptr) return tape_[id].array;
    if (tape_[id].kind == Kind::Output) return clone_node(tape_.node(id), {&value, 1});
    return is_view(tape_[id].kind) ? clone(id, nodes) : value;
  }

  Round& round_;
  const Tape& tape_;
  const Plan& plan_;
  /// For each value, its latest clone, or for a Result that of its Custom. Null if it has none.
  Arrays latest_;
};

}  // namespace

bool rematerialize(Round& round, const Rematerialization& decided) {
  const std::size_t node_count = decided.reruns.size() * 2 * round.tape.size() / round.step_count();
  if (decided.reruns.empty() || node_count > round.attempt.nodes_left) return false;
  round.attempt.nodes_left -= node_count;
  round.attempt.has_clones = true;
  if (debug_enabled()) {
    debug_log(fmt::format("to fit the limit, {} steps run again, which adds about {:.0f}%",
                          decided.reruns.size(), 100 * decided.cost / round.total_cost));
  }
  Rewirer rewirer(round);
  auto rerun = decided.reruns.begin();
  for (StepId id = 0; id < round.step_count(); ++id) {
    for (; rerun != decided.reruns.end() && rerun->before == id; ++rerun) rewirer.repeat(*rerun);
    rewirer.redirect(round.plan.steps[id]);
  }
  return true;
}

}  // namespace ferrule::detail
