// A traced function in the primitives of MLX, for programs that convert it to another format.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "ferrule/custom_op.h"
#include "ferrule/function.h"

namespace ferrule {

/// Values are numbered, and the first are the inputs.
struct PrimitiveGraph {
  struct Primitive {
    using Argument = std::variant<bool, std::int64_t, double, Dtype, Shape, Axes>;

    std::string name;
    std::vector<Argument> arguments;
    std::vector<std::size_t> inputs;
    std::size_t output = 0;
  };

  std::vector<ArraySpec> values;
  std::map<std::size_t, Array> constants;
  std::vector<Primitive> primitives;
  std::vector<std::size_t> outputs;
};

/// Attention, RoPE and quantized matmuls come as the simpler ops that define them. Throws
/// InvalidArgument for an op that has no such form.
PrimitiveGraph to_primitives(const Function& function, const Arrays& examples);

}  // namespace ferrule
