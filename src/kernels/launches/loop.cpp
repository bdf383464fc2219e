#include "kernels/launches/loop.h"

#include <utility>

namespace ferrule::detail {

Strides strides_over(const LoopProgram::View& view, std::size_t rank) {
  Strides strides(rank - view.shape.size(), 0);
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis)
    strides.push_back(view.shape[axis] == 1 ? 0 : view.strides[axis]);
  return strides;
}

LoopSum::LoopSum(const LoopProgram::Value& value) : outer(value.shape) {
  const std::size_t rank = value.shape.size();
  for (const LoopProgram::View& arg : value.args)
    factors.push_back({&arg, strides_over(arg, rank), {}});
  if (value.opcode == LoopOp::Matmul) {
    inner = {value.args[0].shape.back()};
    factors[0].inner = {std::exchange(factors[0].outer[rank - 1], 0)};
    factors[1].inner = {std::exchange(factors[1].outer[rank - 2], 0)};
  }
  for (const int axis : value.axes) {
    inner.push_back(value.args[0].shape[axis]);
    factors[0].inner.push_back(std::exchange(factors[0].outer[axis], 0));
  }
  results = element_count(outer);
  terms = element_count(inner);
}

}  // namespace ferrule::detail
