// Functions of arrays, as transforms take and give them.
#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "ferrule/array.h"

namespace ferrule {

using Arrays = std::vector<Array>;
using Function = std::function<Arrays(const Arrays&)>;
/// For each array, the axis that a batch lies along, or none.
using BatchAxes = std::vector<std::optional<int>>;

/// How to transform a function. A rule that is left out comes from the function's own ops.
struct CustomRules {
  /// A cotangent for each primal.
  std::function<Arrays(const Arrays& primals, const Arrays& cotangents, const Arrays& outputs)>
      vjp = {};
  /// A tangent for each output.
  std::function<Arrays(const Arrays& primals, const Arrays& tangents)> jvp = {};
  /// The outputs for a batch, and where that lies in them.
  std::function<std::pair<Arrays, BatchAxes>(const Arrays& inputs, const BatchAxes& axes)> vmap =
      {};
};

}  // namespace ferrule
