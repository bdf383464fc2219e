// Making the graphs that loops and branches hold, and going through them again.
#pragma once

#include <functional>
#include <optional>

#include "graph/subgraph.h"

namespace ferrule::detail {

/// Gives an instruction's results in its place, or none to leave it as it is.
using Override =
    std::function<std::optional<Arrays>(const TracedGraph::Instruction&, const Operands&)>;
/// All the values of a graph that captures nothing, on these inputs.
Arrays values_of(const TracedGraph& graph, Arrays inputs, const Override& override = {});
Arrays outputs_among(const TracedGraph& graph, const Arrays& values);

/// The graph's outputs, for a caller that drops them unless the bool `is_wanted` is true. Otherwise
/// no index is out of range, and no loop takes a turn.
Arrays run_if(const Array& is_wanted, const TracedGraph& graph, const Arrays& inputs);
/// The results of a Cond by running both of its graphs.
Arrays select_branch(const Subgraph& cond, std::span<const Array> inputs);
/// The results of a Scan, with nodes for each of its turns.
Arrays unroll(const Subgraph& scan, std::span<const Array> inputs);
/// The slice that a Scan's graph takes of a sequence, at this index along its first axis.
Array slice_of(const Array& sequence, std::int64_t index);

/// For a graph that captures only Constants and empty arrays: the same, with ops for them.
TracedGraph without_literals(TracedGraph graph);
/// A graph of `outputs` that takes `inputs`, and captures nothing.
TracedGraph closed_graph(const Trace& trace, const Arrays& inputs, const Arrays& outputs,
                         Coverage coverage);

/// Traces a loop's body, on placeholders. What does not depend on them is left outside the loop.
class LoopBuilder {
 public:
  /// Each gives what stands for it in the body.
  Array add_state(const Array& first);
  Array add_sequence(const Array& sequence);
  /// Makes a value of the body a slice of a sequence, in place of computing it.
  void replace_by_sequence(const Array& value, const Array& sequence);

  /// `outputs` has the next state in the order of `add_state`, and then any rows. The results are
  /// in the same order. `length` is at least 1.
  Arrays scan(const Arrays& outputs, std::int64_t length, bool reverse);
  Arrays while_loop(const Arrays& next);

  struct Link {
    Array inner;
    Array outer;
  };
  [[nodiscard]] const Trace& trace() const { return trace_; }
  [[nodiscard]] const std::vector<Link>& state() const { return state_; }
  [[nodiscard]] const std::vector<Link>& sequences() const { return sequences_; }

 private:
  Arrays finish(Subgraph loop, const Arrays& outputs);

  Trace trace_;
  std::vector<Link> state_;
  std::vector<Link> sequences_;
};

/// `predicate` is one bool. `check` is given both results, and throws unless they are alike.
Arrays make_cond(const Array& predicate, const std::function<Arrays()>& if_true,
                 const std::function<Arrays()>& if_false,
                 const std::function<void(const Arrays&, const Arrays&)>& check = {});

}  // namespace ferrule::detail
