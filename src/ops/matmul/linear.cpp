// A linear layer as one node.
#include "ferrule/fast.h"
#include "ferrule/ops/elementwise.h"
#include "ferrule/ops/products.h"
#include "ferrule/ops/shapes.h"
#include "graph/formula.h"

namespace ferrule::fast {

using namespace detail;

namespace {

Array expand_linear(std::span<const Array> inputs, const FormulaAttributes& /*attributes*/,
                    DeviceId device) {
  const Array product = matmul(inputs[0], transpose(inputs[1], {}, device), device);
  return inputs.size() > 2 ? add(product, inputs[2], device) : product;
}
constexpr Formula linear_formula{"linear", expand_linear};

}  // namespace

Array linear(const Array& x, const Array& weight, const std::optional<Array>& bias,
             StreamOrDevice where) {
  SmallVector<Array, 3> inputs;
  inputs.push_back(x);
  inputs.push_back(weight);
  if (bias) inputs.push_back(*bias);
  return infer_formula(linear_formula, 0, inputs, where.device());
}

}  // namespace ferrule::fast
