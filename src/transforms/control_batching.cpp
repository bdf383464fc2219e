// vmap of loops and branches.
#include <algorithm>

#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "transforms/compiled_calls.h"
#include "transforms/control_flow.h"

namespace ferrule::detail {
namespace {

using Form = Subgraph::Form;

BatchAxes axes_of(const Flags& has_batch) {
  BatchAxes axes;
  for (const bool flag : has_batch) axes.push_back(flag ? std::optional(0) : std::nullopt);
  return axes;
}

Function function_of(const TracedGraph& graph) {
  return [&graph](const Arrays& inputs) { return run(graph, inputs, {}); };
}

Array repeated(const Array& a, std::int64_t size) {
  return broadcast_to(a, with_first_axis(size, a.shape()));
}

/// Both branches run, and each item takes its own.
Arrays batch_predicate(const Subgraph& cond, const Arrays& inputs, const Flags& has_batch) {
  return vmap(
      [&](const Arrays& given) {
        const Array sides[] = {given[0], logical_not(given[0])};
        Arrays results[2];
        for (std::size_t side = 0; side < 2; ++side) {
          Arrays operands(given.begin() + 1, given.end());
          // So that a NaN in the other branch's gradient reaches no operand.
          for (std::size_t i = 0; i < operands.size(); ++i) {
            if (has_batch[i + 1] && is_inexact(operands[i].dtype()))
              operands[i] = where(sides[side], operands[i], stop_gradient(operands[i]));
          }
          results[side] = run_if(sides[side], cond.graphs[side], operands);
        }
        for (std::size_t i = 0; i < results[0].size(); ++i)
          results[0][i] = where(given[0], results[0][i], results[1][i]);
        return results[0];
      },
      axes_of(has_batch))(inputs);
}

Arrays batch_cond(const Subgraph& cond, const Arrays& inputs, const Flags& has_batch) {
  if (has_batch[0]) return batch_predicate(cond, inputs, has_batch);
  const Arrays operands(inputs.begin() + 1, inputs.end());
  const BatchAxes axes = axes_of({has_batch.begin() + 1, has_batch.end()});
  return make_cond(
      inputs[0], [&] { return vmap(function_of(cond.graphs[0]), axes)(operands); },
      [&] { return vmap(function_of(cond.graphs[1]), axes)(operands); });
}

/// A turn of a While that changes nothing once its flag is false.
Arrays masked_turn(const Subgraph& loop, const Arrays& inputs) {
  Arrays next = run_if(inputs[0], loop.body(), inputs);
  for (std::size_t i = 0; i < next.size(); ++i) next[i] = where(inputs[0], next[i], inputs[i]);
  return next;
}

Arrays batch_loop(const Subgraph& subgraph, Arrays inputs, const Flags& has_batch,
                  std::int64_t size) {
  const auto state_count = static_cast<std::ptrdiff_t>(subgraph.state_count);
  Flags inside = spread_over_state(subgraph, has_batch, false);
  const bool ends_apart = subgraph.form == Form::While && inside[0];
  if (ends_apart) std::fill_n(inside.begin(), state_count, true);
  const bool needs_mask = ends_apart && subgraph.results[0].shape.empty();

  LoopBuilder loop;
  for (std::size_t i = 0; i < subgraph.first_constant(); ++i) {
    if (i >= subgraph.state_count) {
      inputs[i] = loop.add_sequence(has_batch[i] ? swapaxes(inputs[i], 0, 1) : inputs[i]);
    } else {
      inputs[i] =
          loop.add_state(inside[i] && !has_batch[i] ? repeated(inputs[i], size) : inputs[i]);
    }
  }
  Flags outside(inside.begin(), inside.begin() + state_count);
  outside.resize(subgraph.results.size(), true);
  const Function turn = needs_mask
                            ? [&](const Arrays& given) { return masked_turn(subgraph, given); }
                            : function_of(subgraph.body());
  const Arrays outputs = vmap(turn, axes_of(inside), axes_of(outside))(inputs);
  Arrays results = subgraph.form == Form::While
                       ? loop.while_loop(outputs)
                       : loop.scan(outputs, subgraph.length, subgraph.reverse);
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (i >= subgraph.state_count) results[i] = swapaxes(results[i], 0, 1);
    if (!outside[i]) results[i] = repeated(results[i], size);
  }
  return results;
}

}  // namespace

Arrays batch_subgraph(const Subgraph& subgraph, const Arrays& inputs, const Flags& has_batch,
                      std::int64_t size) {
  if (size == 0) {
    Arrays results;
    for (const auto& [shape, dtype] : subgraph.results)
      results.push_back(zeros(with_first_axis(0, shape), dtype));
    return results;
  }
  if (subgraph.form == Form::Call)
    return derived_call(subgraph, Derivation::Batch, has_batch, inputs, [&](const Arrays& given) {
      return vmap(function_of(subgraph.body()), axes_of(has_batch))(given);
    });
  return subgraph.form == Form::Cond ? batch_cond(subgraph, inputs, has_batch)
                                     : batch_loop(subgraph, inputs, has_batch, size);
}

}  // namespace ferrule::detail
