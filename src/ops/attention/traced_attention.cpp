#include "ops/attention/traced_attention.h"

#include "ops/attention/written_attention.h"
#include "runtime/device_traits.h"

namespace ferrule::detail {

Traced record_with_fused_attention(const Trace& trace, const Arrays& inputs,
                                   const Arrays& outputs) {
  Traced traced = record(trace, inputs, outputs, Coverage::Dependents);
  const GraphReader reader(trace.number());
  bool has_replaced = false;
  for (const TracedGraph::Instruction& instruction : traced.graph.code) {
    const Op& op = instruction.op;
    if ((op.kind != Kind::Matmul && op.kind != Kind::Composite && !op.is_map(MapOp::Divide)) ||
        is_checking() || !traits_of(op.device).has_attention_gradient)
      continue;
    const Array& value = traced.values[instruction.result];
    std::optional<Array> replacement = with_smaller_score_arrays(reader, value);
    if (std::optional<FusedAttention> fused = fuse_written_attention(reader, value))
      replacement = std::move(fused->result);
    if (!replacement) continue;
    value.node()->stand_for(std::move(*replacement));
    has_replaced = true;
  }
  if (has_replaced) traced = record(trace, inputs, outputs, Coverage::Dependents);
  return traced;
}

}  // namespace ferrule::detail
