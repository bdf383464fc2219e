// The derivatives of loops and branches.
//
// Note [The gradient of a scan]
// It is a scan the other way, whose sequences are the *residuals*: those of the forward turns'
// states and costly values that it needs. It computes the rest again, which fuses. The forward node
// is exchanged for one that also stacks the residuals. The gradient of a constant is a sum over the
// turns, and as much of it as can be is left until after the loop: a sum of matmuls is one matmul
// of the stacked operands, and a sum over a batch is taken once.
#include <algorithm>
#include <numeric>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "transforms/compiled_calls.h"
#include "transforms/control_flow.h"
#include "transforms/sweeps.h"

namespace ferrule::detail {
namespace {

using Form = Subgraph::Form;

/// The values that depend on flagged inputs, by way of the ops that `passes` accepts.
template <typename Passes>
Flags dependents(const TracedGraph& graph, Flags flags, const Passes& passes) {
  flags.reserve(graph.value_count);
  for (const auto& [op, inputs, result, result_count] : graph.code) {
    const bool depends = std::ranges::any_of(inputs, [&](ValueId id) { return flags[id]; });
    flags.resize(flags.size() + result_count, depends && passes(op));
  }
  return flags;
}

bool passes_tangents(const Op& op) {
  return op.has_several_results() || (is_inexact(op.dtype) && !stops_gradient(op));
}

/// Adds each state whose value reaches a flagged output by floats, in some turn.
Flags spread_backwards(const Subgraph& scan, Flags outputs) {
  const TracedGraph& graph = scan.body();
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    Flags reaches(graph.value_count);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i]) reaches[graph.outputs[i]] = true;
    }
    for (std::size_t left = graph.code.size(); left > 0; --left) {
      const auto& [op, inputs, result, result_count] = graph.code[left - 1];
      const auto first = reaches.begin() + result;
      if (!passes_tangents(op) || std::count(first, first + result_count, true) == 0) continue;
      for (const ValueId id : inputs) reaches[id] = true;
    }
    for (std::size_t i = 0; i < scan.state_count; ++i) {
      if (reaches[i] && !outputs[i]) outputs[i] = has_grown = true;
    }
  }
  return outputs;
}

/// That in which the (co)tangent of a state goes from turn to turn. See Note [Long sums].
Dtype carried_dtype(const TracedGraph& body, std::size_t state) {
  const Dtype dtype = body.inputs[state].dtype;
  if (!is_half(dtype)) return dtype;
  Flags flags(body.inputs.size());
  flags[state] = true;
  return dependents(body, flags, continues_chain)[body.outputs[state]] ? Dtype::Float32 : dtype;
}

Array or_zeros(const Tangent& tangent, const Shape& shape, Dtype dtype) {
  return tangent ? astype(*tangent, dtype) : zeros(shape, dtype);
}

Flags presence(const Tangents& tangents) {
  Flags flags;
  for (const Tangent& tangent : tangents) flags.push_back(tangent.has_value());
  return flags;
}

Tangents jvp_graph(const TracedGraph& graph, const Arrays& inputs, const Tangents& tangents) {
  return jvp_sweep(graph, values_of(graph, inputs), tangents);
}

Tangents vjp_graph(const TracedGraph& graph, const Arrays& inputs, const Flags& wanted,
                   const Tangents& cotangents) {
  return vjp_sweep({graph, values_of(graph, inputs)}, wanted, cotangents);
}

/// A call of what `derive` gives for the inputs and the (co)tangents, for those of `specs` that are
/// wanted. See Note [Compiled calls].
template <typename Derive>
Tangents derive_call(Derivation derivation, const Subgraph& call, Arrays inputs,
                     const Tangents& given, std::span<const ArraySpec> specs, const Flags& wanted,
                     const Derive& derive) {
  const auto count = std::ssize(inputs);
  Flags key = wanted;
  for (const Tangent& each : given) {
    key.push_back(each.has_value());
    if (each) inputs.push_back(*each);
  }
  const Arrays found =
      derived_call(call, derivation, std::move(key), inputs, [&](const Arrays& all) {
        Tangents own;
        auto next = all.begin() + count;
        for (const Tangent& each : given) own.push_back(each ? Tangent(*next++) : Tangent());
        const Tangents derived = derive({all.begin(), all.begin() + count}, own);
        Arrays results;
        for (std::size_t i = 0; i < specs.size(); ++i) {
          if (wanted[i]) results.push_back(or_zeros(derived[i], specs[i].shape, specs[i].dtype));
        }
        return results;
      });
  Tangents results(specs.size());
  for (std::size_t i = 0, next = 0; i < specs.size(); ++i) {
    if (wanted[i]) results[i] = found[next++];
  }
  return results;
}

Tangents jvp_call(const Subgraph& call, const Arrays& inputs, const Tangents& tangents) {
  Flags wanted;
  for (const ArraySpec& result : call.results) wanted.push_back(is_inexact(result.dtype));
  return derive_call(
      Derivation::Jvp, call, inputs, tangents, call.results, wanted,
      [&](const Arrays& at, const Tangents& own) { return jvp_graph(call.body(), at, own); });
}

Tangents vjp_call(const Subgraph& call, const Arrays& inputs, const Flags& wanted,
                  const Tangents& cotangents) {
  return derive_call(Derivation::Vjp, call, inputs, cotangents, call.body().inputs, wanted,
                     [&](const Arrays& at, const Tangents& own) {
                       return vjp_graph(call.body(), at, wanted, own);
                     });
}

/// A Cond of what `derive` gives for each branch, for those of `specs` that are wanted.
template <typename Derive>
Tangents derive_branches(const Subgraph& cond, const Array& predicate,
                         std::span<const ArraySpec> specs, const Flags& wanted,
                         const Derive& derive) {
  const auto branch = [&](std::size_t side) {
    return [&, side] {
      const Tangents found = derive(cond.graphs[side]);
      Arrays results;
      for (std::size_t i = 0; i < specs.size(); ++i) {
        if (wanted[i]) results.push_back(or_zeros(found[i], specs[i].shape, specs[i].dtype));
      }
      return results;
    };
  };
  const Arrays found = make_cond(predicate, branch(0), branch(1));
  Tangents results(specs.size());
  for (std::size_t i = 0, next = 0; i < specs.size(); ++i) {
    if (wanted[i]) results[i] = found[next++];
  }
  return results;
}

Tangents jvp_cond(const Subgraph& cond, const Arrays& inputs, const Tangents& tangents) {
  Flags wanted;
  for (const ArraySpec& result : cond.results) wanted.push_back(is_inexact(result.dtype));
  return derive_branches(cond, inputs[0], cond.results, wanted, [&](const TracedGraph& graph) {
    return jvp_graph(graph, {inputs.begin() + 1, inputs.end()},
                     {tangents.begin() + 1, tangents.end()});
  });
}

Tangents vjp_cond(const Subgraph& cond, const Arrays& inputs, const Flags& wanted,
                  const Tangents& cotangents) {
  const Flags of_operands(wanted.begin() + 1, wanted.end());
  Tangents found = derive_branches(
      cond, inputs[0], cond.body().inputs, of_operands, [&](const TracedGraph& graph) {
        return vjp_graph(graph, {inputs.begin() + 1, inputs.end()}, of_operands, cotangents);
      });
  found.insert(found.begin(), std::nullopt);
  return found;
}

/// A loop whose state is the given one's and then its tangents.
Tangents jvp_loop(const Subgraph& subgraph, Arrays inputs, Tangents tangents) {
  const TracedGraph& body = subgraph.body();
  const Flags is_active = spread_over_state(subgraph, presence(tangents), true);
  LoopBuilder loop;
  for (std::size_t i = 0; i < subgraph.state_count; ++i) inputs[i] = loop.add_state(inputs[i]);
  for (std::size_t i = 0; i < subgraph.first_constant(); ++i) {
    if (i >= subgraph.state_count) {
      inputs[i] = loop.add_sequence(inputs[i]);
      if (tangents[i]) tangents[i] = loop.add_sequence(*tangents[i]);
    } else if (is_active[i]) {
      tangents[i] =
          loop.add_state(or_zeros(tangents[i], inputs[i].shape(), carried_dtype(body, i)));
    }
  }
  const Arrays values = values_of(body, inputs);
  const Tangents found = jvp_sweep(body, values, tangents);
  Arrays outputs = outputs_among(body, values);
  outputs.resize(subgraph.state_count, Array(nullptr));
  std::vector<std::size_t> owners;
  for (std::size_t i = 0; i < found.size(); ++i) {
    const bool is_state = i < subgraph.state_count;
    if (is_state ? !is_active[i] : !found[i]) continue;
    const Array& like = is_state ? *tangents[i] : values[body.outputs[i]];
    outputs.push_back(or_zeros(found[i], like.shape(), like.dtype()));
    owners.push_back(i);
  }
  const Arrays made = subgraph.form == Form::While
                          ? loop.while_loop(outputs)
                          : loop.scan(outputs, subgraph.length, subgraph.reverse);
  Tangents results(found.size());
  for (std::size_t i = 0; i < owners.size(); ++i)
    results[owners[i]] = made[subgraph.state_count + i];
  return results;
}

/// The sum over a loop's turns of one term of a constant's cotangent.
struct TurnSum {
  enum class Way : std::uint8_t { InState, AsProduct };

  Way way;
  std::size_t place;  ///< Among the states, or of the first of its two rows.
  /// The linear ops that lie between it and the cotangent, the last first.
  std::vector<Op> rest;
};

/// See Note [The gradient of a scan].
class ScanGradient {
 public:
  ScanGradient(const Subgraph& scan, const Arrays& inputs, const Flags& wanted)
      : scan_(scan), body_(scan.body()), inputs_(inputs), wanted_(wanted), sums_(inputs.size()) {}

  Tangents run(const Arrays& results, const Tangents& cotangents) && {
    Flags is_active = spread_over_state(scan_, wanted_, true);
    const Flags is_needed = spread_backwards(scan_, presence(cotangents));
    Tangents given(cotangents.size());
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (i >= scan_.state_count) {
        if (cotangents[i]) given[i] = loop_.add_sequence(*cotangents[i]);
      } else if (is_active[i] && is_needed[i]) {
        given[i] =
            loop_.add_state(or_zeros(cotangents[i], inputs_[i].shape(), carried_dtype(body_, i)));
      } else {
        is_active[i] = false;
      }
    }
    const Tangents found = vjp_sweep({body_, trace_turn()}, is_active, given);

    std::vector<std::optional<std::size_t>> places(scan_.first_constant());
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const Array& input = inputs_[i];
      if (i < scan_.state_count && given[i]) {
        places[i] = next_.size();
        next_.push_back(or_zeros(found[i], input.shape(), given[i]->dtype()));
      } else if (i < scan_.first_constant() && found[i]) {
        places[i] = rows_.size();
        rows_.push_back(astype(*found[i], input.dtype()));
      } else if (found[i]) {
        add_terms(*found[i], {}, sums_[i]);
      }
    }
    Arrays outputs = next_;
    outputs.insert(outputs.end(), rows_.begin(), rows_.end());
    save_residuals(outputs, results);
    made_ = loop_.scan(outputs, scan_.length, !scan_.reverse);

    Tangents totals(inputs_.size());
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      if (i < places.size() && places[i] && wanted_[i])
        totals[i] = made_[*places[i] + (i < scan_.state_count ? 0 : next_.size())];
      for (const TurnSum& sum : sums_[i]) add_to(totals[i], finish(sum));
    }
    return totals;
  }

 private:
  static bool is_saved(const Op& op) {
    if (op.kind == Kind::Call) return op.as<CallAttributes>().rules.vjp != nullptr;
    // A loop within is run again, as it may have many residuals of its own.
    return op.subgraph() == nullptr && !is_view(op.kind) && !has_no_inputs(op.kind) &&
           op.kind != Kind::Map && op.kind != Kind::Concatenate;
  }

  /// The values of a forward turn, with placeholders for those that may become residuals.
  Arrays trace_turn() {
    const std::vector<ArraySpec> specs = specs_of(body_);
    const auto saved = [&](ValueId id) {
      ids_of_saved_.push_back(id);
      return saved_.emplace_back(loop_.trace().placeholder(specs[id]));
    };
    Arrays operands = inputs_;
    for (std::size_t i = 0; i < scan_.first_constant(); ++i) {
      operands[i] =
          i < scan_.state_count ? saved(static_cast<ValueId>(i)) : loop_.add_sequence(inputs_[i]);
    }
    return values_of(body_, operands,
                     [&](const TracedGraph::Instruction& instruction,
                         const Operands& /*operands*/) -> std::optional<Arrays> {
                       if (!is_saved(instruction.op)) return std::nullopt;
                       Arrays results;
                       for (ValueId i = 0; i < instruction.result_count; ++i)
                         results.push_back(saved(instruction.result + i));
                       return results;
                     });
  }

  /// Makes sequences of the placeholders that `outputs` need.
  void save_residuals(const Arrays& outputs, const Arrays& results) {
    const Arrays needed = record(loop_.trace(), {}, outputs, Coverage::Dependents).graph.captured;
    Subgraph forward = scan_;
    std::vector<ValueId>& stacked = forward.graphs.front().outputs;
    std::vector<std::pair<Array, std::size_t>> residuals;
    for (std::size_t i = 0; i < saved_.size(); ++i) {
      if (std::ranges::find(needed, saved_[i].node(), &Array::node) == needed.end()) continue;
      const auto first_row = stacked.begin() + static_cast<std::ptrdiff_t>(scan_.state_count);
      const std::size_t place =
          std::find(first_row, stacked.end(), ids_of_saved_[i]) - stacked.begin();
      if (place == stacked.size()) stacked.push_back(ids_of_saved_[i]);
      residuals.emplace_back(saved_[i], place);
    }
    if (residuals.empty()) return;
    const Arrays made = make_subgraph_op(sealed(std::move(forward)), inputs_);
    for (const auto& [value, place] : residuals) loop_.replace_by_sequence(value, made[place]);
    // Only the thread that traces a function has its nodes yet.
    for (std::size_t i = 0; i < results.size(); ++i) {
      Node* output = results[i].node();
      if (output != nullptr && output->kind == Kind::Output && !output->is_evaluated() &&
          !output->inputs.front().is_evaluated())
        output->inputs.front() = made[i].node()->inputs.front();
    }
  }

  [[nodiscard]] bool is_inside(const Array& a) const {
    return a.node()->trace >= loop_.trace().number() && !a.is_evaluated();
  }

  /// Its transpose, as the array itself where that is one.
  [[nodiscard]] Array transposed(const Array& a) const {
    const Node& node = *a.node();
    return is_inside(a) && node.kind == Kind::Transpose && a.ndim() == 2 ? node.inputs.front()
                                                                         : matrix_transpose(a);
  }

  void add_terms(const Array& term, std::vector<Op> rest, std::vector<TurnSum>& sums) {
    const Node& node = *term.node();
    const auto is_alike = [&](const Array& input) { return input.shape() == term.shape(); };
    const bool is_open = is_inside(term);
    const bool is_alike_map =
        is_open && node.kind == Kind::Map && std::ranges::all_of(node.inputs, is_alike);
    if (is_alike_map && node.is_map(MapOp::Add)) {
      for (const Array& input : node.inputs) add_terms(input, rest, sums);
    } else if (is_alike_map && node.is_map(MapOp::Cast) && is_floating(node.dtype) &&
               is_floating(node.inputs[0].dtype())) {
      add_terms(node.inputs[0], std::move(rest), sums);
    } else if (is_open &&
               (node.kind == Kind::Reshape || node.kind == Kind::Transpose ||
                (node.kind == Kind::Reduce && node.as<ReduceAttributes>().op == ReduceOp::Sum))) {
      rest.push_back(op_of(node));
      add_terms(node.inputs[0], std::move(rest), sums);
    } else if (is_open && node.kind == Kind::Matmul) {
      sums.push_back({TurnSum::Way::AsProduct, rows_.size(), std::move(rest)});
      rows_.insert(rows_.end(), {transposed(node.inputs[0]), node.inputs[1]});
    } else {
      sums.push_back({TurnSum::Way::InState, next_.size(), std::move(rest)});
      next_.push_back(
          added(loop_.add_state(zeros(term.shape(), working_dtype(term.dtype()))), term));
    }
  }

  /// The gradient of a gather goes straight into the total, and so costs no pass over its table.
  [[nodiscard]] Array added(const Array& total, const Array& term) const {
    const Node& node = *term.node();
    if (!is_inside(term) || node.kind != Kind::Scatter ||
        node.as<ScatterAttributes>().op != ScatterOp::Sum || node.dtype != total.dtype() ||
        constant_value(node.inputs[0]).value_or(1).bits() != 0)
      return total + term;
    Operands operands(node.inputs.begin(), node.inputs.end());
    operands[0] = total;
    return apply_one(node, operands);
  }

  [[nodiscard]] Array finish(const TurnSum& sum) const {
    // The turns join the axis that the matmul sums over.
    const auto joined = [&](std::size_t row) {
      return flatten(moveaxis(made_[next_.size() + row], 0, -3), -3, -2);
    };
    Array total = sum.way == TurnSum::Way::InState
                      ? made_[sum.place]
                      : matmul(matrix_transpose(joined(sum.place)), joined(sum.place + 1));
    for (std::size_t left = sum.rest.size(); left > 0; --left)
      total = apply_one(sum.rest[left - 1], {&total, 1});
    return total;
  }

  const Subgraph& scan_;
  const TracedGraph& body_;
  const Arrays& inputs_;
  const Flags& wanted_;
  LoopBuilder loop_;
  Arrays saved_;
  std::vector<ValueId> ids_of_saved_;
  // The backward body's outputs, and the loop's results.
  Arrays next_;
  Arrays rows_;
  Arrays made_;
  std::vector<std::vector<TurnSum>> sums_;  ///< For each input.
};

}  // namespace

Flags spread_over_state(const Subgraph& loop, Flags inputs, bool by_floats) {
  const TracedGraph& body = loop.body();
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    const Flags values =
        dependents(body, inputs, [&](const Op& op) { return !by_floats || passes_tangents(op); });
    for (std::size_t i = 0; i < loop.state_count; ++i) {
      if (values[body.outputs[i]] && !inputs[i] && (!by_floats || is_inexact(body.inputs[i].dtype)))
        inputs[i] = has_grown = true;
    }
  }
  return inputs;
}

Tangents jvp_subgraph(const Subgraph& subgraph, const Arrays& inputs, const Tangents& tangents) {
  if (subgraph.form == Form::Call) return jvp_call(subgraph, inputs, tangents);
  return subgraph.form == Form::Cond ? jvp_cond(subgraph, inputs, tangents)
                                     : jvp_loop(subgraph, inputs, tangents);
}

Tangents vjp_subgraph(const Subgraph& subgraph, const Arrays& inputs, const Flags& wanted,
                      const Arrays& results, const Tangents& cotangents) {
  switch (subgraph.form) {
    case Form::Call: return vjp_call(subgraph, inputs, wanted, cotangents);
    case Form::Cond: return vjp_cond(subgraph, inputs, wanted, cotangents);
    case Form::Scan: return ScanGradient(subgraph, inputs, wanted).run(results, cotangents);
    case Form::While: break;
  }
  refuse("while_loop",
         "it has no gradient, as the number of its turns is not known. Use scan with a length, or "
         "jvp or jacfwd.");
}

}  // namespace ferrule::detail
