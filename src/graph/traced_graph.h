// The part of the graph that a traced function built, as a list of ops that can be made again.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/trace.h"

namespace ferrule::detail {

/// Values are numbered: the inputs, and then the results of each instruction in turn.
using ValueId = std::int32_t;

struct TracedGraph {
  struct Instruction {
    Op op;
    SmallVector<ValueId, 3> inputs;
    ValueId result = 0;  ///< The first.
    ValueId result_count = 1;
  };

  /// The last `random_keys` are not the caller's, but draws from the thread's random state.
  std::vector<ArraySpec> inputs;
  std::size_t random_keys = 0;
  Arrays captured;
  std::vector<Instruction> code;
  std::vector<ValueId> outputs;
  ValueId value_count = 0;
  bool is_element_wise = false;
};

enum class Coverage : std::uint8_t {
  Dependents,  ///< What depends on the inputs.
  AllMade,     ///< Also what was made during the trace, so that the graph holds no such value.
};

struct Traced {
  TracedGraph graph;
  Arrays values;  ///< The traced arrays themselves. Results that no output needs are null.
};
Traced record(const Trace& trace, const Arrays& inputs, const Arrays& outputs, Coverage coverage);

using Operands = SmallVector<Array, 4>;
Operands operands_of(const TracedGraph::Instruction& instruction, const Arrays& values);

}  // namespace ferrule::detail
