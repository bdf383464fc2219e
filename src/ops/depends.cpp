// An order for evaluation, made of ordinary edges.
#include "ferrule/function.h"
#include "ferrule/ops.h"

namespace ferrule {

Arrays depends(const Arrays& inputs, const Arrays& dependencies) {
  // Choosing between a value and itself, by an element of each dependency.
  Array choice(true);
  for (const Array& dependency : dependencies) {
    if (dependency.size() == 0) continue;
    const std::vector<Index> origin(dependency.ndim(), std::int64_t{0});
    choice = logical_xor(choice, get_items(dependency, origin));
  }
  Arrays results;
  results.reserve(inputs.size());
  for (const Array& input : inputs) results.push_back(where(choice, input, input));
  return results;
}

}  // namespace ferrule
