// Attention and its gradients out of basic ops, a block of queries at a time, so that only one
// block's scores need exist. The inputs and the result are as `AttentionParameters` has them,
// and a cotangent is (batch, heads, queries, features).
#pragma once

#include <span>

#include "ferrule/function.h"
#include "graph/traced_graph.h"

namespace ferrule::detail {

/// The inputs of any node of attention, with score arrays that have four axes and suit the kernels.
Operands attention_operands(std::span<const Array> inputs, const AttentionParameters& parameters);

/// Gives q, k and v features of 0 up to a multiple of 8, where the kernels gain more by aligned
/// rows than the copies cost. The result then has such features too.
void align_heads(std::span<Array> inputs);

Array plain_attention(std::span<const Array> inputs, const AttentionParameters& parameters);
Array plain_logsumexp(std::span<const Array> inputs,
                      const AttentionLogsumexpParameters& parameters);

/// Those of q, k, v and any sinks, in the working dtype. That of the sinks is (batch, heads, 1, 1).
Arrays plain_attention_gradients(std::span<const Array> inputs,
                                 const AttentionParameters& parameters, const Array& cotangent);
Array plain_bias_gradient(std::span<const Array> inputs,
                          const AttentionBiasGradientParameters& parameters,
                          const Array& cotangent);

/// With zeros for the keys that a mask array hides from every query, such as padding. Whatever they
/// hold then reaches no gradient.
Arrays without_hidden_keys(std::span<const Array> inputs, const AttentionParameters& parameters);

}  // namespace ferrule::detail
