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
  AttentionShape shape{inputs[0].dtype(), q[0], q[1], v[1], q[2], v[2], q[3], v[3]};
  shape.score = static_cast<const ScoreFunction&>(parameters);
  for (int i = 0; i < parameters.steps.array_count(); ++i)
    shape.arrays[i] = {inputs[3 + i].dtype(), inputs[3 + i].shape(0)};
  shape.bits = parameters.bits;
  shape.group_size = parameters.group_size;
  if (shape.bits != 0) shape.value_size = inputs.back().shape(3) * shape.group_size;
  return shape;
}

}  // namespace ferrule::detail
