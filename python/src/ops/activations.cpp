// The private submodule `_activations`, on which those of `nn` are written.
#include "ferrule/activations.h"

#include "bindings.h"

namespace ferrule::python {

void bind_activations(nb::module_& core) {
  nb::module_ m = core.def_submodule("_activations", "Private: use ferrule.nn.");
  const auto def_plain = [&](const char* name, decltype(&nn::relu) op) {
    m.def(
        name, [op](OperandArgument x) { return op(x.array(), {}); }, "x"_a);
  };
  def_plain("relu", nn::relu);
  def_plain("relu2", nn::relu2);
  def_plain("relu6", nn::relu6);
  def_plain("softplus", nn::softplus);
  def_plain("log_sigmoid", nn::log_sigmoid);
  def_plain("hardswish", nn::hardswish);
  def_plain("silu", nn::silu);
  def_plain("mish", nn::mish);
  def_plain("gelu", nn::gelu);
  def_plain("gelu_approx", nn::gelu_approx);
  def_plain("gelu_fast_approx", nn::gelu_fast_approx);
  const auto def_with_parameter = [&](const char* name, decltype(&nn::elu) op) {
    m.def(
        name,
        [op](OperandArgument x, OperandArgument parameter) {
          return op(x.array(), Operand(parameter.object), {});
        },
        "x"_a, "parameter"_a);
  };
  def_with_parameter("leaky_relu", nn::leaky_relu);
  def_with_parameter("elu", nn::elu);
  m.def(
      "log_softmax", [](const Array& x, int axis) { return nn::log_softmax(x, axis); }, "x"_a,
      "axis"_a);
}

}  // namespace ferrule::python
