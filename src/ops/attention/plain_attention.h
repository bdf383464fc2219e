// Attention and its gradients out of basic ops, a block of queries at a time, so that only one
// block's scores need exist. The inputs and the result are as `AttentionParameters` has them,
// and a cotangent is (batch, heads, queries, features).
#pragma once

#include <span>

#include "ferrule/function.h"
#include "graph/composite.h"

namespace ferrule::detail {

Array plain_attention(std::span<const Array> inputs, const AttentionParameters& parameters);

enum class MaskGradient : std::uint8_t { Skip, Compute };

/// One for each input, in the working dtype. That of the sinks is (batch, heads, 1, 1).
Arrays plain_attention_gradients(std::span<const Array> inputs,
                                 const AttentionParameters& parameters, const Array& cotangent,
                                 MaskGradient mask_gradient);

/// Those of q, k, v and any sinks, by the device's kernel if it has one.
Arrays attention_gradients(std::span<const Array> inputs, const AttentionParameters& parameters,
                           const Array& result, const Array& cotangent);

}  // namespace ferrule::detail
