#include "transforms/sweeps.h"

#include <algorithm>
#include <numeric>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"
#include "transforms/checks.h"
#include "transforms/saved_values.h"

namespace ferrule::detail {
namespace {

bool stops_gradient(const Op& op) {
  return op.kind == Kind::Mark && op.as<MarkAttributes>().mark == Mark::StopGradient;
}

[[noreturn]] void refuse_custom(const Op& op) {
  refuse(op.as<CustomAttributes>().name,
         "it has no derivative. Give it one with custom_function, or use stop_gradient.");
}

/// The results of a Call, as its user saw them where there are any.
Arrays results_of(const TracedGraph::Instruction& instruction, const Arrays& values) {
  Arrays results;
  for (ValueId i = 0; i < instruction.result_count; ++i) {
    const Array& marked = values[instruction.result + i];
    results.push_back(marked.node() != nullptr
                          ? marked
                          : values[*(instruction.inputs.end() - instruction.result_count + i)]);
  }
  return results;
}

Arrays arguments_of(const TracedGraph::Instruction& instruction, const Arrays& values) {
  const Operands all = operands_of(instruction, values);
  return {all.begin(), all.end() - instruction.result_count};
}

/// The sum of a value's cotangents. Those of its slices are written in place, so that n slices cost
/// no n passes over it.
class Total {
 public:
  void add(const Array& term) { add_to(whole_, term); }
  void add(const Array& term, Window window) { parts_.emplace_back(term, std::move(window)); }
  [[nodiscard]] bool is_zero() const { return !whole_ && parts_.empty(); }

  /// A sum of slices is laid out as `like` is, so that undoing a transposition copies nothing.
  Array take(const Array& like) {
    if (whole_ && parts_.empty()) return *std::exchange(whole_, std::nullopt);
    const Strides& strides = like.strides();
    if (whole_ || like.is_contiguous() || std::count(strides.begin(), strides.end(), 0) != 0)
      return take_in_order(like);
    Axes order(like.ndim());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return strides[a] > strides[b]; });
    for (auto& [term, window] : parts_) {
      term = make_transpose(term, order);
      for (Shape* list : {&window.starts, &window.steps, &window.shape}) {
        const Shape old = *list;
        for (int axis = 0; axis < like.ndim(); ++axis) (*list)[axis] = old[order[axis]];
      }
    }
    Axes back(like.ndim());
    for (int axis = 0; axis < like.ndim(); ++axis) back[order[axis]] = axis;
    return make_transpose(take_in_order(make_transpose(like, order)), back);
  }

 private:
  /// The axis along which the parts lie side by side and fill the array, if they are views, which
  /// no update could fuse with. It sorts them along that axis.
  std::optional<int> tiled_axis(const Array& like) {
    if (whole_ || parts_.size() < 2) return std::nullopt;
    const Shape& some = parts_.front().second.shape;
    const auto axis = static_cast<int>(
        std::mismatch(some.begin(), some.end(), like.shape().begin()).first - some.begin());
    if (axis == like.ndim()) return std::nullopt;
    std::stable_sort(parts_.begin(), parts_.end(), [&](const auto& a, const auto& b) {
      return a.second.starts[axis] < b.second.starts[axis];
    });
    std::int64_t end = 0;
    for (const auto& [term, window] : parts_) {
      Shape expected = like.shape();
      expected[axis] = window.shape[axis];
      if (!is_view(term.node()->kind) || term.shape() != expected || window.starts[axis] != end ||
          window.steps != Shape(like.ndim(), 1))
        return std::nullopt;
      end += window.shape[axis];
    }
    return end == like.shape(axis) ? std::optional(axis) : std::nullopt;
  }

  Array take_in_order(const Array& like) {
    if (const std::optional<int> axis = tiled_axis(like)) {
      Arrays terms;
      for (auto& [term, window] : std::exchange(parts_, {})) terms.push_back(std::move(term));
      return make_concatenate(terms, *axis, default_device());
    }
    Array sum = whole_ ? *whole_ : zeros_like(like);
    // The box around all that is not zero.
    Shape low = whole_ ? Shape(like.ndim(), 0) : like.shape();
    Shape high = whole_ ? like.shape() : Shape(like.ndim(), -1);
    for (const auto& [term, window] : parts_) {
      bool is_apart = false;
      for (int axis = 0; axis < like.ndim(); ++axis) {
        const std::int64_t end =
            window.starts[axis] + (window.shape[axis] - 1) * window.steps[axis];
        const auto [first, last] = std::minmax(window.starts[axis], end);
        is_apart |= first > high[axis] || last < low[axis];
        low[axis] = std::min(low[axis], first);
        high[axis] = std::max(high[axis], last);
      }
      sum = make_slice_update(sum, is_apart ? term : make_slice(sum, window) + term, window,
                              default_device());
    }
    *this = {};
    return sum;
  }

  Tangent whole_;
  std::vector<std::pair<Array, Window>> parts_;
};

class Backward {
 public:
  explicit Backward(const Traced& traced)
      : graph_(traced.graph),
        values_(traced.values),
        saved_(traced),
        totals_(values_.size()),
        is_active_(values_.size()) {
    find_active();
  }

  Arrays run(const Tangents& cotangents) && {
    for (std::size_t i = 0; i < cotangents.size(); ++i) add(graph_.outputs[i], cotangents[i]);
    for (std::size_t left = graph_.code.size(); left > 0; --left) {
      const TracedGraph::Instruction& instruction = graph_.code[left - 1];
      const auto first = totals_.begin() + instruction.result;
      if (std::all_of(first, first + instruction.result_count,
                      [](const Total& total) { return total.is_zero(); }))
        continue;
      const DeviceScope scope(instruction.op.device);
      instruction.op.has_several_results() ? vjp_several(instruction) : vjp_one(instruction);
    }
    Arrays results;
    for (std::size_t i = 0; i < graph_.inputs.size(); ++i)
      results.push_back(totals_[i].take(values_[i]));
    return results;
  }

 private:
  /// Those that depend on an input by way of floats alone, or are integer inputs or views of them.
  void find_active() {
    std::fill_n(is_active_.begin(), graph_.inputs.size(), true);
    for (const TracedGraph::Instruction& instruction : graph_.code) {
      const Op& op = instruction.op;
      const auto flows = [&](ValueId id) {
        return is_active_[id] && (is_view(op.kind) || is_inexact(values_[id].dtype()));
      };
      const bool keeps = op.has_several_results() || is_inexact(op.dtype) ||
                         (is_view(op.kind) && op.kind != Kind::Alias);
      const std::size_t first_index = op.kind == Kind::Gather    ? 1
                                      : op.kind == Kind::Scatter ? 2
                                                                 : instruction.inputs.size();
      if (std::any_of(instruction.inputs.begin() + first_index, instruction.inputs.end(),
                      [&](ValueId id) { return is_active_[id] && is_inexact(op.dtype); }))
        refuse("vjp",
               "an index has no gradient. Leave it out of the primals, or use stop_gradient.");
      std::fill_n(is_active_.begin() + instruction.result, instruction.result_count,
                  keeps && !stops_gradient(op) &&
                      std::any_of(instruction.inputs.begin(), instruction.inputs.end(), flows));
      for (ValueId id = instruction.result;
           op.has_several_results() && id < instruction.result + instruction.result_count; ++id)
        is_active_[id] =
            is_active_[id] && values_[id].node() != nullptr && is_inexact(values_[id].dtype());
    }
  }

  [[nodiscard]] bool is_wanted(ValueId id) const {
    return is_active_[id] && is_inexact(values_[id].dtype());
  }

  void add(ValueId id, const Tangent& term) {
    if (term && is_wanted(id)) totals_[id].add(*term);
  }

  void vjp_one(const TracedGraph::Instruction& instruction) {
    const Array cotangent = totals_[instruction.result].take(values_[instruction.result]);
    if (instruction.op.kind == Kind::Slice)
      return totals_[instruction.inputs[0]].add(cotangent,
                                                window_of(instruction.op, instruction.op.shape));
    Operands inputs;
    Wanted wanted;
    for (const ValueId id : instruction.inputs) {
      inputs.push_back(saved_[id]);
      wanted.push_back(is_wanted(id));
    }
    const Tangents found =
        vjp_rule({instruction.op, inputs, saved_[instruction.result]}, wanted, cotangent);
    for (std::size_t i = 0; i < found.size(); ++i) add(instruction.inputs[i], found[i]);
  }

  void vjp_several(const TracedGraph::Instruction& instruction) {
    if (instruction.op.kind == Kind::Custom) refuse_custom(instruction.op);
    const auto& call = instruction.op.as<CallAttributes>();
    const Arrays results = results_of(instruction, values_);
    Arrays cotangents;
    for (ValueId i = 0; i < instruction.result_count; ++i) {
      Total& total = totals_[instruction.result + i];
      if (call.rules.vjp) {
        cotangents.push_back(total.take(results[i]));
      } else if (!total.is_zero()) {
        add(instruction.inputs[call.argument_count + i], total.take(results[i]));
      }
    }
    if (!call.rules.vjp) return;
    const Arrays arguments = arguments_of(instruction, values_);
    const Arrays found =
        matched("custom_function", "cotangent", call.rules.vjp(arguments, cotangents, results),
                "argument", arguments);
    for (std::size_t i = 0; i < found.size(); ++i) add(instruction.inputs[i], found[i]);
  }

  const TracedGraph& graph_;
  const Arrays& values_;
  SavedValues saved_;
  std::vector<Total> totals_;
  std::vector<bool> is_active_;
};

/// The values whose tangents reach an output.
std::vector<bool> needed_values(const TracedGraph& graph) {
  std::vector<bool> is_needed(graph.value_count);
  for (const ValueId id : graph.outputs) is_needed[id] = true;
  for (std::size_t left = graph.code.size(); left > 0; --left) {
    const TracedGraph::Instruction& instruction = graph.code[left - 1];
    const Op& op = instruction.op;
    const auto first = is_needed.begin() + instruction.result;
    if (std::find(first, first + instruction.result_count, true) ==
        first + instruction.result_count)
      continue;
    if (stops_gradient(op) || (!op.has_several_results() && !is_inexact(op.dtype))) continue;
    const bool has_rule = op.kind == Kind::Call && op.as<CallAttributes>().rules.jvp;
    for (std::size_t i = 0;
         i < instruction.inputs.size() - (has_rule ? instruction.result_count : 0); ++i)
      is_needed[instruction.inputs[i]] = true;
  }
  return is_needed;
}

Tangents jvp_several(const TracedGraph::Instruction& instruction, const Arrays& values,
                     const Tangents& given) {
  if (instruction.op.kind == Kind::Custom) refuse_custom(instruction.op);
  const auto& call = instruction.op.as<CallAttributes>();
  if (!call.rules.jvp) return {given.begin() + call.argument_count, given.end()};
  const Arrays arguments = arguments_of(instruction, values);
  Arrays tangents;
  for (const Array& argument : arguments)
    tangents.push_back(given[tangents.size()].value_or(zeros_like(argument)));
  const Arrays found = matched("custom_function", "tangent", call.rules.jvp(arguments, tangents),
                               "output", results_of(instruction, values));
  return {found.begin(), found.end()};
}

}  // namespace

Linearization::Linearization(const Function& function, const Arrays& primals) {
  Arrays inputs;
  inputs.reserve(primals.size());
  for (const Array& primal : primals) inputs.push_back(trace_.follow(primal));
  outputs_ = function(inputs);
  traced_ = record(trace_, inputs, outputs_, Coverage::Dependents);
}

Arrays Linearization::vjp(const Tangents& cotangents) const {
  return Backward(traced_).run(cotangents);
}

Arrays Linearization::jvp(const Tangents& given) const {
  const TracedGraph& graph = traced_.graph;
  const Arrays& values = traced_.values;
  const std::vector<bool> is_needed = needed_values(graph);
  std::vector<Tangent> tangents(values.size());
  const auto set = [&](std::size_t id, const Tangent& tangent) {
    if (tangent && is_inexact(tangent->dtype()) && is_needed[id]) tangents[id] = tangent;
  };
  for (std::size_t i = 0; i < given.size(); ++i) set(i, given[i]);
  for (const TracedGraph::Instruction& instruction : graph.code) {
    const auto first = is_needed.begin() + instruction.result;
    Tangents own;
    for (const ValueId id : instruction.inputs) own.push_back(tangents[id]);
    if (std::find(first, first + instruction.result_count, true) ==
            first + instruction.result_count ||
        stops_gradient(instruction.op) ||
        std::none_of(own.begin(), own.end(),
                     [](const Tangent& tangent) { return tangent.has_value(); }))
      continue;
    const DeviceScope scope(instruction.op.device);
    if (instruction.op.has_several_results()) {
      const Tangents found = jvp_several(instruction, values, own);
      for (std::size_t i = 0; i < found.size(); ++i) set(instruction.result + i, found[i]);
    } else if (is_inexact(instruction.op.dtype)) {
      set(instruction.result,
          jvp_rule({instruction.op, operands_of(instruction, values), values[instruction.result]},
                   own));
    }
  }
  Arrays results;
  for (const ValueId id : graph.outputs)
    results.push_back(tangents[id] ? *tangents[id] : zeros_like(values[id]));
  return results;
}

}  // namespace ferrule::detail
