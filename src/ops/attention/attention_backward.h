// The gradients of attention, as nodes that the device may have kernels for.
#pragma once

#include <span>

#include "ferrule/function.h"
#include "graph/composite.h"

namespace ferrule::detail {

class AttentionBackward {
 public:
  /// The cotangent is (batch, heads, queries, features).
  AttentionBackward(std::span<const Array> inputs, const AttentionParameters& parameters,
                    const Array& result, const Array& cotangent);

  /// Those of q, k, v and any sinks.
  [[nodiscard]] Arrays of_operands() const;
  /// That of the score array which this step adds.
  [[nodiscard]] Array of_bias(int step) const;

 private:
  AttentionParameters parameters_;
  Arrays inputs_;  ///< Of a gradient's node.
};

}  // namespace ferrule::detail
