// Following what a transformed function builds.
//
// Note [Traces]
// A transform gives its function inputs that carry the number of a trace, and every node carries
// the highest number of its inputs. Numbers rise, so a transform finds its part of the graph
// without looking at the rest. Until a thread's outermost trace ends, its nodes keep their inputs
// even when they are evaluated.
#pragma once

#include <cstdint>

#include "ferrule/custom_op.h"
#include "ferrule/function.h"
#include "graph/node.h"
#include "graph/nodes.h"

namespace ferrule::detail {

class Trace {
 public:
  Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  [[nodiscard]] TraceNumber number() const { return number_; }
  /// The value of `a`, under another identity.
  [[nodiscard]] Array follow(const Array& a) const;
  /// A dense array that has no value.
  [[nodiscard]] Array placeholder(const ArraySpec& spec, DeviceId device = default_device()) const;

 private:
  TraceNumber number_;
  TraceNumber outer_;
};

/// The calling thread's innermost; 0 if it has none.
TraceNumber current_trace();
/// Whether it depends on the inputs of a trace that has not ended.
bool is_traced(const Node& node);
/// For a traced node that is about to be evaluated.
void keep_inputs(const Array& a);
/// The end of `Node::set_evaluated` for such a node.
void finish_kept(Node& node) noexcept;

/// The results, which transforms will treat by these rules.
Arrays with_rules(const Arrays& arguments, Arrays results, CustomRules rules);

}  // namespace ferrule::detail
