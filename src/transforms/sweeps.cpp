#include "transforms/sweeps.h"

#include <algorithm>
#include <numeric>

#include "ferrule/ops.h"
#include "ops/attention/traced_attention.h"
#include "ops/checks.h"
#include "ops/elementwise/primitives.h"
#include "ops/elementwise/slopes.h"
#include "runtime/device_scope.h"
#include "transforms/checks.h"
#include "transforms/control_flow.h"
#include "transforms/integer_arithmetic.h"
#include "transforms/saved_values.h"
#include "transforms/stencil_sums.h"

namespace ferrule::detail {
namespace {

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

// Note [Long sums]
// Adding 16-bit floats one by one stalls: in bfloat16, 256 + 1 is 256. So the many cotangents of
// one value are summed in float32, and so is a (co)tangent that grows along a chain of linear Maps,
// as a scan's carry does. Short sums stay narrow, as do the residual streams of all but the deepest
// networks, so that ordinary training takes no more memory.
constexpr int longest_narrow_sum = 4;

bool is_long_chain(int additions, const Array& value) {
  constexpr int longest_large_chain = 64;
  constexpr std::int64_t large = 1 << 16;
  return is_half(value.dtype()) &&
         additions > (value.size() > large ? longest_large_chain : longest_narrow_sum);
}

/// The sum of a value's cotangents. Those of its slices are written in place, so that n slices cost
/// no n passes over it.
class Total {
 public:
  /// `additions` are those of the chain that the term comes along.
  void add(const Array& term, int additions) {
    terms_.push_back(term);
    chain_ = std::max(chain_, additions);
  }
  void add(const Array& term, Window window) { parts_.emplace_back(term, std::move(window)); }
  [[nodiscard]] bool is_zero() const { return terms_.empty() && parts_.empty(); }
  [[nodiscard]] int additions() const { return chain_ + static_cast<int>(terms_.size()) - 1; }

  Array take(const Array& like) {
    Array sum = terms_.size() == 1 && parts_.empty() ? std::move(terms_[0]) : take_unrounded(like);
    terms_.clear();
    if (sum.dtype() != like.dtype()) sum = astype(sum, like.dtype(), sum.device());
    return sum;
  }

  /// In float32 if it is a long sum of 16-bit floats.
  Array take_unrounded(const Array& like) {
    const bool is_long =
        is_half(like.dtype()) && (terms_.size() + overlap_count() > longest_narrow_sum ||
                                  (terms_.size() > 1 && is_long_chain(additions(), like)));
    for (const Array& term : terms_) {
      const Array widened = is_long ? astype(term, Dtype::Float32, term.device()) : term;
      whole_ = whole_ ? ferrule::add(*whole_, widened, term.device()) : widened;
    }
    Array sum = parts_.empty() && whole_ ? *whole_
                : is_long                ? with_parts(astype(like, Dtype::Float32))
                                         : with_parts(like);
    *this = {};
    return sum;
  }

 private:
  /// The box around some windows.
  struct Box {
    /// Grows it, and says whether the window may meet an earlier one.
    bool add(const Window& window) {
      low.resize(window.shape.size(), INT64_MAX);
      high.resize(window.shape.size(), -1);
      bool is_apart = false;
      for (std::size_t axis = 0; axis < low.size(); ++axis) {
        const std::int64_t end =
            window.starts[axis] + (window.shape[axis] - 1) * window.steps[axis];
        const auto [first, last] = std::minmax(window.starts[axis], end);
        is_apart |= first > high[axis] || last < low[axis];
        low[axis] = std::min(low[axis], first);
        high[axis] = std::max(high[axis], last);
      }
      return !is_apart;
    }

    Shape low;
    Shape high;
  };

  [[nodiscard]] std::size_t overlap_count() const {
    Box box;
    return std::ranges::count_if(parts_, [&](const auto& part) { return box.add(part.second); });
  }

  /// A sum of slices is laid out as `like` is, so that undoing a transposition copies nothing.
  Array with_parts(const Array& like) {
    for (auto& [term, window] : parts_) term = astype(term, like.dtype());
    if (whole_) whole_ = astype(*whole_, like.dtype());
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

  /// The axis along which the parts lie side by side and fill the array, if a Concatenate would
  /// fuse with them as well as updates do. It sorts them along that axis.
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
      if ((parts_.size() > most_fused_parts && !is_view(term.node()->kind)) ||
          term.shape() != expected || window.starts[axis] != end ||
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
    if (const std::optional<Array> shifted = sum_of_stencil(parts_, like.shape()))
      return whole_ ? *whole_ + *shifted : *shifted;
    Array sum = whole_ ? *whole_ : zeros_like(like);
    Box box;
    for (const auto& [term, window] : parts_) {
      const bool overlaps = box.add(window) || whole_;
      sum = make_slice_update(sum, overlaps ? make_slice(sum, window) + term : term, window,
                              default_device());
    }
    return sum;
  }

  SmallVector<Array, 2> terms_;
  int chain_ = 0;
  std::vector<std::pair<Array, Window>> parts_;
  Tangent whole_;  ///< The sum of the terms, while it is taken.
};

class Backward {
 public:
  /// Only the `wanted` inputs get a cotangent.
  Backward(const Traced& traced, std::vector<bool> wanted)
      : graph_(traced.graph),
        values_(traced.values),
        saved_(traced),
        totals_(values_.size()),
        is_active_(std::move(wanted)) {
    find_active();
  }

  void run(const Tangents& cotangents) {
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
  }

  Total& total_of(std::size_t input) { return totals_[input]; }

 private:
  /// Those that depend on an input by way of floats alone, or are integer inputs or views of them.
  void find_active() {
    is_active_.resize(values_.size());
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

  void add(ValueId id, const Tangent& term, int additions = 0) {
    if (term && is_wanted(id)) totals_[id].add(*term, additions);
  }

  /// See Note [Long sums].
  void vjp_chain(const TracedGraph::Instruction& instruction) {
    const int additions = totals_[instruction.result].additions();
    const Array& result = values_[instruction.result];
    const Array cotangent = totals_[instruction.result].take_unrounded(result);
    Operands inputs;
    for (const ValueId id : instruction.inputs) inputs.push_back(saved_[id]);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (!is_wanted(instruction.inputs[i])) continue;
      const Array term =
          *times_slope(instruction.op.as<MapAttributes>().op, i, inputs, result, cotangent);
      add(instruction.inputs[i],
          term.shape() == inputs[i].shape() ? term : summed_to(term, inputs[i]), additions);
    }
  }

  void vjp_one(const TracedGraph::Instruction& instruction) {
    if (continues_chain(instruction.op)) return vjp_chain(instruction);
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

  void vjp_held(const Subgraph& subgraph, const TracedGraph::Instruction& instruction) {
    const Operands inputs = operands_of(instruction, values_);
    const auto first = values_.begin() + instruction.result;
    const Arrays results(first, first + instruction.result_count);
    Tangents cotangents;
    for (const Array& result : results) {
      Total& total = totals_[instruction.result + cotangents.size()];
      cotangents.push_back(total.is_zero() ? Tangent() : total.take(result));
    }
    Flags wanted;
    for (const ValueId id : instruction.inputs) wanted.push_back(is_wanted(id));
    const Tangents found =
        vjp_subgraph(subgraph, {inputs.begin(), inputs.end()}, wanted, results, cotangents);
    for (std::size_t i = 0; i < found.size(); ++i) add(instruction.inputs[i], found[i]);
  }

  void vjp_several(const TracedGraph::Instruction& instruction) {
    if (const Subgraph* held = instruction.op.subgraph()) return vjp_held(*held, instruction);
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
  if (const Subgraph* held = instruction.op.subgraph()) {
    const Operands inputs = operands_of(instruction, values);
    return jvp_subgraph(*held, {inputs.begin(), inputs.end()}, given);
  }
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

Traced record_for_sweeps(const Trace& trace, const Arrays& inputs, const Arrays& outputs,
                         Direction direction) {
  Traced traced = direction == Direction::Backward
                      ? record_with_fused_attention(trace, inputs, outputs)
                      : record(trace, inputs, outputs, Coverage::Dependents);
  treat_integers_as_floats(traced);
  return traced;
}

Linearization::Linearization(const Function& function, const Arrays& primals, Direction direction) {
  Arrays inputs;
  inputs.reserve(primals.size());
  for (const Array& primal : primals) inputs.push_back(trace_.follow(primal));
  outputs_ = function(inputs);
  traced_ = record_for_sweeps(trace_, inputs, outputs_, direction);
}

Arrays input_cotangents(const Traced& traced, const Tangents& cotangents) {
  const std::size_t count = traced.graph.inputs.size();
  Backward backward(traced, std::vector(count, true));
  backward.run(cotangents);
  Arrays results;
  for (std::size_t i = 0; i < count; ++i)
    results.push_back(backward.total_of(i).take(traced.values[i]));
  return results;
}

Arrays Linearization::jvp(Tangents given) const {
  const Arrays& values = traced_.values;
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i]) given[i] = astype(*given[i], values[i].dtype());
  }
  Arrays results;
  for (const Tangent& found : jvp_sweep(traced_.graph, values, given)) {
    const Array& output = values[traced_.graph.outputs[results.size()]];
    results.push_back(found ? astype(*found, output.dtype()) : zeros_like(output));
  }
  return results;
}

bool stops_gradient(const Op& op) {
  return op.kind == Kind::Mark && op.as<MarkAttributes>().mark == Mark::StopGradient;
}

bool continues_chain(const Op& op) {
  return is_half(op.dtype) && (op.is_map(MapOp::Add) || op.is_map(MapOp::Subtract) ||
                               op.is_map(MapOp::Multiply) || op.is_map(MapOp::Select));
}

Tangents vjp_sweep(const Traced& traced, const std::vector<bool>& wanted,
                   const Tangents& cotangents) {
  Backward backward(traced, wanted);
  backward.run(cotangents);
  Tangents results(wanted.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    Total& total = backward.total_of(i);
    if (wanted[i] && !total.is_zero()) results[i] = total.take_unrounded(traced.values[i]);
  }
  return results;
}

Tangents jvp_sweep(const TracedGraph& graph, const Arrays& values, const Tangents& given) {
  const std::vector<bool> is_needed = needed_values(graph);
  std::vector<Tangent> tangents(values.size());
  std::vector<int> additions(values.size());  // See Note [Long sums].
  const auto set = [&](std::size_t id, const Tangent& tangent) {
    if (tangent && is_inexact(tangent->dtype()) && is_needed[id]) tangents[id] = tangent;
  };
  for (std::size_t i = 0; i < given.size(); ++i) {
    set(i, given[i]);
    // It is wide because it has come along a long chain.
    if (given[i] && given[i]->dtype() != values[i].dtype()) additions[i] = INT16_MAX;
  }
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
    const bool is_chain = continues_chain(instruction.op);
    if (is_chain) {
      int& count = additions[instruction.result];
      for (const ValueId id : instruction.inputs) count = std::max(count, additions[id]);
      count += own.back() && own[own.size() - 2] ? 1 : 0;
    }
    const bool is_long =
        is_chain && is_long_chain(additions[instruction.result], values[instruction.result]);
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (own[i])
        own[i] = astype(*own[i], is_long ? Dtype::Float32 : values[instruction.inputs[i]].dtype());
    }
    if (instruction.op.has_several_results()) {
      const Tangents found = jvp_several(instruction, values, own);
      for (std::size_t i = 0; i < found.size(); ++i) set(instruction.result + i, found[i]);
    } else if (is_inexact(instruction.op.dtype)) {
      set(instruction.result,
          jvp_rule({instruction.op, operands_of(instruction, values), values[instruction.result]},
                   own));
    }
  }
  Tangents results;
  for (const ValueId id : graph.outputs) results.push_back(tangents[id]);
  return results;
}

}  // namespace ferrule::detail
