// Following what a transformed function builds.
//
// Note [Traces]
// A transform gives its function inputs that carry the number of a trace, and every node carries
// the highest number of its inputs. Numbers rise, so a transform finds its part of the graph
// without looking at the rest. Until a thread's outermost trace ends, its nodes keep their inputs
// even when they are evaluated.
#pragma once

#include <cstdint>
#include <memory>

#include "ferrule/custom_op.h"
#include "ferrule/function.h"
#include "graph/node.h"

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

/// What a Reshape to the same shape stands for.
enum class Mark : std::uint8_t {
  None,
  Identity,  ///< The planner does not merge ops on it with equal ops on its input.
  StopGradient,
  CallResult,
};
Array make_mark(const Array& a, Mark mark);

/// Of a Call, whose inputs are a function's arguments and then its results. Only transforms see a
/// Call: it hangs on the marks of those results, until the outermost trace ends.
struct CallPayload final : Payload {
  CustomRules rules;
  std::size_t argument_count = 0;
};

struct CallResultPayload final : Payload {
  CallResultPayload(Array its_call, std::size_t its_index)
      : call(std::move(its_call)), index(its_index) {}

  Array call;
  std::size_t index;
};

/// The results, which transforms will treat by these rules.
Arrays with_rules(const Arrays& arguments, Arrays results, CustomRules rules);

}  // namespace ferrule::detail
