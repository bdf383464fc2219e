// Nodes that hold graphs: calls, loops and branches.
//
// Note [Subgraphs]
// Such a node is a Custom, so it has several results and is never merged. Its graphs capture
// nothing: whatever they use is an input of the node, in any layout. They are planned once, however
// often they run.
//
// A loop's inputs are its *state*, its *sequences* and its *constants*, in that order. Its graph
// takes the state, a slice of each sequence along the first axis, and the constants. It gives the
// next state, and then a *row* of each stacked result.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "graph/traced_graph.h"

namespace ferrule::detail {

struct Subgraph {
  enum class Form : std::uint8_t {
    Call,  ///< Its graph runs once.
    Scan,
    /// It has no sequences and no rows, and goes on while any element of its first state is true.
    /// If that has several, a turn leaves the items of the batch whose element is false as they
    /// are.
    While,
    Cond,  ///< The first input is one bool. The first graph, or else the second, takes the others.
  };

  Form form;
  std::vector<TracedGraph> graphs;
  std::size_t state_count = 0;
  std::size_t sequence_count = 0;
  std::int64_t length = 0;  ///< Of a Scan. At least 1.
  bool reverse = false;

  // `sealed` works out the rest.
  std::vector<ArraySpec> results = {};
  DeviceId device = {};
  /// Whether its ops are on several devices, or run code that is not ferrule's own.
  bool needs_host = false;
  bool may_raise = false;  ///< See Note [Index checks].
  /// How many instructions it goes through at the most, which may be infinitely many.
  double instruction_count = 0;
  /// Whether the host would take longer to make its nodes than the device to compute them.
  bool has_small_arrays = false;
  /// Equal only for subgraphs that run alike.
  std::uint64_t identity = 0;

  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] const TracedGraph& body() const { return graphs.front(); }
  [[nodiscard]] std::size_t first_constant() const { return state_count + sequence_count; }
  /// If so, an eval waits for it, and so can be interrupted.
  [[nodiscard]] bool is_long() const { return instruction_count > 0x1p20; }
};

std::shared_ptr<const Subgraph> sealed(Subgraph subgraph);

/// A Custom whose inputs keep their layouts. It gets its results here.
Arrays make_custom(CustomAttributes custom, std::span<const Array> inputs,
                   std::span<const ArraySpec> outputs, DeviceId device);
/// The inputs have the shapes and dtypes that its form asks for.
Arrays make_subgraph_op(std::shared_ptr<const Subgraph> subgraph, std::span<const Array> inputs);

/// The shape and dtype of each value.
std::vector<ArraySpec> specs_of(const TracedGraph& graph);

/// Numbers that are equal for two ops of one kind exactly if their attributes are. False, for a
/// Composite that cannot be compared and for the kinds with several results.
using AttributeWords = SmallVector<std::int64_t, 16>;
bool append_attributes(const Op& op, AttributeWords& words);

inline Shape with_first_axis(std::int64_t size, Shape shape) {
  shape.insert(shape.begin(), size);
  return shape;
}
inline Shape without_first_axis(const Shape& shape) { return {shape.begin() + 1, shape.end()}; }

}  // namespace ferrule::detail
