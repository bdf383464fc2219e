// The part of the graph that a traced function built, as a list of ops that can be made again.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "graph/nodes.h"
#include "graph/trace.h"
#include "ops/remaking.h"

namespace ferrule::detail {

/// Values are numbered: the inputs, and then the results of each line in turn.
using ValueId = std::int32_t;

struct TracedGraph {
  /// One of kind Input has no inputs, and gives the captured array that its attribute names.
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
  AllMade,     ///< Also what was made during the trace, so that the recipe holds no such value.
};

struct Traced {
  TracedGraph graph;
  Arrays values;  ///< The traced arrays themselves. Results that no output needs are null.
};
Traced record(const Trace& trace, const Arrays& inputs, const Arrays& outputs, Coverage coverage);

/// As `apply_one`.
Arrays apply_several(const Op& op, std::span<const Array> inputs);

/// `inputs` includes the random keys. With `resizes`, an element-wise recipe follows their sizes.
Arrays run(const TracedGraph& graph, const Arrays& inputs, const Arrays& captured,
           bool resizes = false);

using Operands = SmallVector<Array, 4>;
Operands operands_of(const TracedGraph::Instruction& instruction, const Arrays& values);

/// Throws unless each array has the shape of its twin, and casts it to that dtype.
Arrays matched(std::string_view op, std::string_view what, const Arrays& given,
               std::string_view twins_name, std::span<const Array> twins);

}  // namespace ferrule::detail
