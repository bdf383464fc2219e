// The transforms that take derivatives.
#include <algorithm>

#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "ops/checks.h"
#include "transforms/checks.h"
#include "transforms/gradient_cache.h"
#include "transforms/sweeps.h"

namespace ferrule {

using namespace detail;

namespace {

Tangents as_tangents(const Arrays& arrays) { return {arrays.begin(), arrays.end()}; }

/// Whether it is more than a view of what has a value or stands for one, as weights are.
bool is_computed(const Array& a) {
  const Node* node = a.node();
  while (is_view(node->kind) && is_traced(*node) && !node->is_evaluated())
    node = node->inputs.front().node();
  return is_traced(*node) && !node->is_evaluated() && node->kind != Kind::Placeholder;
}

/// One batch of sweeps for each array that the sweeps start from.
Function jacobian(std::string_view op, Function function, Direction direction) {
  return [=, function = std::move(function)](const Arrays& inputs) {
    const bool is_forward = direction == Direction::Forward;
    const Linearization linear(function, inputs, direction);
    const Arrays& outputs = linear.outputs();
    for (const Arrays* side : {&inputs, &outputs}) {
      for (const Array& a : *side) {
        if (!is_floating(a.dtype()))
          refuse(op, "it needs real floats in and out, not {}.", name_of(a.dtype()));
      }
    }
    const Arrays& starts = is_forward ? inputs : outputs;
    Arrays blocks(inputs.size() * outputs.size(), Array(0.0F));
    for (std::size_t i = 0; i < starts.size(); ++i) {
      const auto sweep = [&](const Arrays& unit) {
        Tangents given(starts.size());
        given[i] = reshape(unit[0], starts[i].shape());
        return is_forward ? linear.jvp(given) : linear.vjp(given);
      };
      const Arrays found = vmap(sweep)({identity(starts[i].size(), starts[i].dtype())});
      for (std::size_t j = 0; j < found.size(); ++j) {
        const std::size_t output = is_forward ? j : i;
        const std::size_t input = is_forward ? i : j;
        Shape shape = outputs[output].shape();
        shape.append(inputs[input].shape().begin(), inputs[input].shape().end());
        blocks[output * inputs.size() + input] =
            reshape(is_forward ? moveaxis(found[j], 0, -1) : found[j], shape);
      }
    }
    return blocks;
  };
}

}  // namespace

std::pair<Arrays, Arrays> vjp(const Function& function, const Arrays& primals,
                              const Arrays& cotangents) {
  const Linearization linear(function, primals);
  return {
      linear.outputs(),
      linear.vjp(as_tangents(matched("vjp", "cotangent", cotangents, "output", linear.outputs())))};
}

std::pair<Arrays, Arrays> jvp(const Function& function, const Arrays& primals,
                              const Arrays& tangents) {
  const Tangents given = as_tangents(matched("jvp", "tangent", tangents, "primal", primals));
  const Linearization linear(function, primals, Direction::Forward);
  return {linear.outputs(), linear.jvp(given)};
}

std::function<std::pair<Arrays, Arrays>(const Arrays&)> value_and_grad(
    Function function, std::optional<std::vector<int>> inputs) {
  return [function = std::move(function), inputs = std::move(inputs)](const Arrays& all) {
    Arrays primals = inputs ? Arrays() : all;
    for (const int index : inputs.value_or(std::vector<int>())) {
      if (index < 0 || static_cast<std::size_t>(index) >= all.size())
        refuse("grad", "there is no input {} among {}.", index, all.size());
      primals.push_back(all[index]);
    }
    const auto of_chosen = [&](const Arrays& chosen) {
      Arrays arguments = all;
      for (std::size_t i = 0; i < chosen.size(); ++i)
        arguments[inputs ? (*inputs)[i] : i] = chosen[i];
      Arrays outputs = function(arguments);
      if (outputs.empty() || outputs[0].size() != 1) {
        refuse(
            "grad",
            "the function's first output must be one number, but has shape {}. Reduce it with sum "
            "or mean, or use vjp.",
            outputs.empty() ? Shape{0} : outputs[0].shape());
      }
      return outputs;
    };
    return outputs_and_gradient(std::cref(of_chosen), primals);
  };
}

Function grad(Function function, std::optional<std::vector<int>> inputs) {
  return [both = value_and_grad(std::move(function), std::move(inputs))](const Arrays& all) {
    return both(all).second;
  };
}

Function jacfwd(Function function) {
  return jacobian("jacfwd", std::move(function), Direction::Forward);
}
Function jacrev(Function function) {
  return jacobian("jacrev", std::move(function), Direction::Backward);
}
Function hessian(Function function) { return jacfwd(jacrev(std::move(function))); }

Function custom_function(Function function, CustomRules rules, bool only_refine) {
  if (!only_refine) rules = as_users(std::move(rules));
  return [function = std::move(function), rules = std::move(rules)](const Arrays& inputs) {
    return with_rules(inputs, function(inputs), rules);
  };
}

Function checkpoint(Function function) {
  return [function = std::move(function)](const Arrays& inputs) {
    if (current_trace() == 0) return function(inputs);
    const Trace trace;
    Arrays followed;
    for (const Array& input : inputs) followed.push_back(trace.follow(input));
    Arrays outputs = function(followed);
    auto graph =
        std::make_shared<TracedGraph>(record(trace, followed, outputs, Coverage::AllMade).graph);
    // What it captured may need a gradient too.
    Arrays arguments = inputs;
    for (Array& captured : std::exchange(graph->captured, {}))
      arguments.push_back(std::move(captured));

    const auto backward = [graph](const Arrays& primals, const Arrays& cotangents,
                                  const Arrays& /*outputs*/) {
      const auto again = [&](const Arrays& given) {
        Arrays all = given;
        for (std::size_t i = 0; i < all.size(); ++i) {
          if (!is_inexact(all[i].dtype())) all[i] = primals[i];
        }
        const auto middle = all.begin() + static_cast<std::ptrdiff_t>(graph->inputs.size());
        // Activations wait for the cotangents, so that the work is not done again too early.
        for (std::size_t i = 0; i < graph->inputs.size(); ++i) {
          if (is_computed(primals[i])) all[i] = depends({all[i]}, cotangents).front();
        }
        return run(*graph, Arrays(all.begin(), middle), Arrays(middle, all.end()));
      };
      return vjp(again, primals, cotangents).second;
    };
    return with_rules(arguments, std::move(outputs), {backward});
  };
}

}  // namespace ferrule
