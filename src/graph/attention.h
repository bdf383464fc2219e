// The sizes of the nodes of attention.
#pragma once

#include <span>

#include "base/attention_shape.h"
#include "graph/composite.h"

namespace ferrule::detail {

/// From the inputs of attention, its logsumexp or its gradients.
inline AttentionShape attention_shape(std::span<const Array> inputs,
                                      const AttentionParameters& parameters) {
  const Shape& q = inputs[0].shape();
  const Shape& v = inputs[2].shape();
  MaskKind mask = parameters.causal ? MaskKind::Causal : MaskKind::None;
  if (!parameters.steps.empty())
    mask = inputs[3].dtype() == Dtype::Bool ? MaskKind::Boolean : MaskKind::Additive;
  return {inputs[0].dtype(), mask, q[0], q[1], v[1], q[2], v[2], q[3], v[3], parameters.has_sinks};
}

}  // namespace ferrule::detail
