// Looking at how arrays were made, before differentiation or during an eval.
#pragma once

#include <optional>

#include "graph/node.h"

namespace ferrule::detail {

inline const Array& input_of(const Array& a, std::size_t index = 0) {
  return a.node()->inputs[index];
}

/// Another thread's eval may be letting go of a node's inputs, unless this thread's eval has
/// claimed the node, or its trace has made it. Only such nodes are *open*.
class GraphReader {
 public:
  /// For a tape, on which every node is claimed or evaluated.
  GraphReader() = default;
  explicit GraphReader(TraceNumber trace) : trace_(trace) {}

  /// Input, unless it is open or needs no inputs.
  [[nodiscard]] Kind kind_of(const Array& a) const {
    const Node& node = *a.node();
    if (has_no_inputs(node.kind)) return node.kind;
    if (node.is_evaluated() || std::max(node.trace, node.made_in) < trace_) return Kind::Input;
    return node.is_replaced ? Kind::Replaced : node.kind;
  }
  [[nodiscard]] std::optional<MapOp> map_op_of(const Array& a) const {
    if (kind_of(a) != Kind::Map) return {};
    return a.node()->as<MapAttributes>().op;
  }
  /// Whether it has the floats of its first input, though perhaps in another dtype.
  [[nodiscard]] bool is_float_copy(const Array& a) const {
    if (kind_of(a) == Kind::Replaced) return true;
    return map_op_of(a) == MapOp::Cast && is_floating(a.dtype()) &&
           is_floating(input_of(a).dtype()) && input_of(a).shape() == a.shape();
  }
  [[nodiscard]] bool is_for_gradients() const { return trace_ != 0; }
  [[nodiscard]] bool may_need_gradient(const Array& a) const {
    return is_for_gradients() && a.node()->trace >= trace_ && is_inexact(a.dtype());
  }

  /// What every element is, if a short formula of constants gives that.
  [[nodiscard]] std::optional<double> number_of(const Array& a, int depth = 4) const;

 private:
  TraceNumber trace_ = 0;
};

}  // namespace ferrule::detail
