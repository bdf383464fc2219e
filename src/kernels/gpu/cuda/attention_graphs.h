// Attention and its gradients, as the graphs that cuDNN knows for them.
#pragma once

#include "kernels/gpu/cuda/dnn_graph.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/attention.h"

namespace ferrule::detail::cuda {

/// The graphs' tensors. Those that are not operands, the result or gradients are dense.
struct AttentionSlot {
  enum : int {
    q,
    k,
    v,
    out,
    logsumexp,  ///< A float32 for each query: the logarithm of its sum of weights.
    cotangent,
    of_q,
    of_k,
    of_v,
    means,      ///< Scratch: a float32 for each query.
    sums_of_q,  ///< Scratch: float32, like q.
    // Scalars.
    scale,
    one,
    minus_infinity,
    queries,
    keys,
    count
  };
};

DnnGraph attention_graph(const AttentionShape& shape, const AttentionLayout& layout);
DnnGraph attention_gradient_graph(const AttentionShape& shape, const AttentionLayout& layout);

}  // namespace ferrule::detail::cuda
