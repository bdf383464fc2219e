// Calling a traced graph with as few nodes as will do.
//
// Note [Compiled calls]
// A large graph becomes one node that holds it, and a small one with a single result a Formula.
// Planning puts the graph's ops in the place of either, so they fuse, donate and are fitted as if
// they had been written out; an eval that has an executable never makes them. A transform turns
// such a call into a call of another graph, which is derived once. The one for a gradient computes
// the forward values again, so only graphs of small arrays are one node while a transform is on.
#pragma once

#include <memory>
#include <vector>

#include "ferrule/function.h"
#include "graph/subgraph.h"

namespace ferrule::detail {

class CompiledCall {
 public:
  /// Where it is preferred, a large graph too is a Formula if it can be, so that any number of
  /// calls is inlined, and may be rolled.
  enum class Inlining : std::uint8_t { WithinBounds, Preferred };

  explicit CompiledCall(std::shared_ptr<const TracedGraph> graph,
                        Inlining inlining = Inlining::WithinBounds);

  /// As `run`, with what the graph has captured.
  Arrays operator()(const Arrays& inputs, bool resizes) const;

 private:
  void make_subgraph();
  [[nodiscard]] Arrays call_subgraph(const Arrays& inputs) const;
  [[nodiscard]] Arrays call_formula(const Arrays& inputs, bool resizes) const;

  std::shared_ptr<const TracedGraph> graph_;
  bool suits_formula_;
  std::shared_ptr<const Subgraph> subgraph_;  ///< Null if the graph is small.
  bool suits_transforms_ = false;
  Arrays operands_;                ///< What it takes after the inputs.
  std::vector<ValueId> results_;   ///< Of the graph, for each of the subgraph's.
  std::vector<std::size_t> tail_;  ///< The instructions that make the outputs of those: views.
};

/// As `closed_graph` of all that was made, in the order of its making, by which loops are rolled.
TracedGraph graph_as_made(const Trace& trace, const Arrays& inputs, const Arrays& outputs);

enum class Derivation : std::uint8_t { Jvp, Vjp, Batch };

/// What `derive` gives for the inputs. It is traced once for each call, `key` and set of shapes.
Arrays derived_call(const Subgraph& call, Derivation derivation, std::vector<bool> key,
                    const Arrays& inputs, const Function& derive);

}  // namespace ferrule::detail
