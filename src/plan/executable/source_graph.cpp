#include "plan/executable/source_graph.h"

#include "plan/claims.h"

namespace ferrule::detail {

SourceGraph::SourceGraph(const Tape& tape) : nodes_(tape.size()), is_held_(tape.size()) {
  for (EntryId id = 0; id < tape.size(); ++id) {
    nodes_[id] = &tape.node(id);
    is_held_[id] = tape[id].is_held ? 1 : 0;
  }
}

SourceGraph::~SourceGraph() {
  if (claim_ != 0) claims().end(claim_);
}

}  // namespace ferrule::detail
