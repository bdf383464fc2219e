// What the planner's passes call for the nodes that hold subgraphs. It is defined in loops/.
//
// Note [Subgraphs on the host]
// A node runs as one launch where it can. Where it cannot, the host runs its graphs, turn by turn,
// as ordinary evals: if they span devices or have custom ops, while values are checked or spilled,
// and if it does not fit in memory, as those evals are then made to fit.
#pragma once

#include <span>

#include "plan/plan.h"

namespace ferrule::detail {

struct Binding;

/// Unwinds an eval, with nothing of its stage run. Its caller then calls `run_subgraph_on_host`.
struct NeedsHost {
  std::uint64_t identity;  ///< Of the Subgraph.
};

/// Throws NeedsHost, but never in a dry run.
void encode_subgraph(const Binding& binding, const Step& step);

/// Evaluates the first node that `targets` need of those that hold such a subgraph. With none
/// given, it is the first whose inputs all have values. False if there is none.
bool run_subgraph_on_host(std::span<const Array> targets, std::optional<std::uint64_t> identity);

/// While it lives, the thread may record a tape, though it has one. That must be of its own nodes.
class [[nodiscard]] NestedEval {
 public:
  NestedEval();
  NestedEval(const NestedEval&) = delete;
  NestedEval& operator=(const NestedEval&) = delete;
  ~NestedEval();

 private:
  bool was_inside_eval_;
};

}  // namespace ferrule::detail
