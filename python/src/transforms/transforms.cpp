// vmap, checkpoint, custom_function and depends, over trees.
#include "ferrule/transforms.h"

#include <memory>

#include "ferrule/error.h"
#include "ferrule/ops/elementwise.h"
#include "transforms/loops.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

/// An axis for each array of `tree`, from a tree of axes that may stop short of its leaves.
void spread_axes(nb::handle axes, nb::handle tree, const std::string& name, BatchAxes& found,
                 int depth = 0) {
  check_tree_depth(depth);
  if (!is_branch(axes)) {
    if (!axes.is_none() && PyIndex_Check(axes.ptr()) == 0)
      throw InvalidArgument("vmap: " + name + " must hold ints or None, not a " +
                            type_name_of(axes) + ".");
    found.resize(found.size() + arrays_in(tree).size(),
                 axes.is_none() ? std::nullopt : std::optional(to_axis(axes)));
    return;
  }
  if (!is_dict(axes) && nb::len(axes) == 1 && as_array(tree) != nullptr)
    return spread_axes(axes[0], tree, name, found, depth + 1);
  const auto refuse = [&] {
    return InvalidArgument("vmap: " + name +
                           " does not match the form of the arrays: " + nb::repr(axes).c_str() +
                           " meets a " + type_name_of(tree) + " that has other entries.");
  };
  if (!(is_dict(axes) ? is_dict(tree) : is_list_or_tuple(tree)) || nb::len(axes) != nb::len(tree))
    throw refuse();
  if (!is_dict(axes)) {
    for (std::size_t i = 0; i < nb::len(tree); ++i)
      spread_axes(axes[i], tree[i], name, found, depth + 1);
    return;
  }
  for (const auto [key, value] : nb::borrow<nb::dict>(tree)) {
    if (!nb::borrow<nb::dict>(axes).contains(key)) throw refuse();
    spread_axes(axes[key], value, name, found, depth + 1);
  }
}

BatchAxes axes_for(nb::handle axes, nb::handle tree, const std::string& name) {
  BatchAxes found;
  spread_axes(axes, tree, name, found);
  return found;
}

Wrapper batched(const nb::callable& given, const nb::object& input_axes,
                const nb::object& output_axes) {
  return wrapping(given, [=](nb::handle function, const nb::args& args, const nb::kwargs& kwargs) {
    // For one argument, the axes may leave out the tuple around it.
    const bool is_bare =
        args.size() == 1 && (PyDict_Check(input_axes.ptr()) ||
                             (is_list_or_tuple(input_axes) && nb::len(input_axes) != 1));
    nb::object form;
    const auto call = [&](const Arrays& inputs) {
      form = call_python(function, *with_arrays(args, inputs), **kwargs);
      return only_arrays_in(form, "vmap: the function's result");
    };
    const BatchAxes axes = axes_for(input_axes, is_bare ? args[0] : nb::handle(args), "in_axes");
    const Arrays results =
        vmap(call, axes, [&] { return axes_for(output_axes, form, "out_axes"); })(arrays_in(args));
    return with_arrays(form, results);
  });
}

/// Calls the function through a transform of flat arrays.
nb::object through(const std::function<Function(Function)>& transform, nb::handle function,
                   const nb::args& args, const nb::kwargs& kwargs, nb::object& form) {
  const nb::tuple tree = nb::make_tuple(args, kwargs);
  const Arrays results = transform([&](const Arrays& inputs) {
    const nb::object given = with_arrays(tree, inputs);
    const nb::object result = call_python(function, *given[0], **given[1]);
    form = skeleton_of(result);
    return arrays_in(result);
  })(arrays_in(tree));
  return with_arrays(form, results);
}

/// What the rules of one call need. A node may let go of it on any thread.
struct CallForms {
  nb::object rules;
  nb::object arguments;
  nb::object keywords;
  nb::object results;

  /// One argument stands for itself, and several come as a tuple.
  [[nodiscard]] nb::object bare(const nb::object& all) const {
    return nb::len(arguments) == 1 ? nb::object(all[0]) : all;
  }
  [[nodiscard]] nb::object primals(const Arrays& arrays) const {
    return bare(with_arrays(arguments, arrays));
  }
};

std::pair<Arrays, BatchAxes> batch_by_rule(const CallForms& forms, const Arrays& inputs,
                                           const BatchAxes& axes) {
  auto next = axes.begin();
  const nb::object axis_tree = map_leaves(forms.arguments, [&](nb::handle leaf) {
    return as_array(leaf) != nullptr ? nb::cast(*next++) : nb::none();
  });
  const nb::object result = call_python(forms.rules["vmap"], forms.primals(inputs),
                                        forms.bare(axis_tree), **forms.keywords);
  if (!is_list_or_tuple(result) || nb::len(result) != 2)
    throw InvalidArgument("custom_function: the vmap rule must return the outputs and their axes.");
  return {arrays_in(result[0]), axes_for(result[1], result[0], "the rule's axes")};
}

CustomRules rules_for(const std::shared_ptr<CallForms>& forms) {
  CustomRules rules;
  const auto given = nb::borrow<nb::dict>(forms->rules);
  if (given.contains("vjp")) {
    rules.vjp = [forms](const Arrays& primals, const Arrays& cotangents, const Arrays& outputs) {
      return arrays_in(call_python(forms->rules["vjp"], forms->primals(primals),
                                   with_arrays(forms->results, cotangents),
                                   with_arrays(forms->results, outputs), **forms->keywords));
    };
  }
  if (given.contains("jvp")) {
    rules.jvp = [forms](const Arrays& primals, const Arrays& tangents) {
      return arrays_in(call_python(forms->rules["jvp"], forms->primals(primals),
                                   forms->primals(tangents), **forms->keywords));
    };
  }
  if (given.contains("vmap"))
    rules.vmap = [forms](const Arrays& inputs, const BatchAxes& axes) {
      return batch_by_rule(*forms, inputs, axes);
    };
  return rules;
}

/// Its state is in its `__dict__`, where the garbage collector sees it.
struct CustomFunction {};

nb::object call_custom(nb::handle self, const nb::args& args, const nb::kwargs& kwargs) {
  const auto forms =
      shared_under_gil(CallForms{self.attr("_rules"), skeleton_of(args), kwargs, {}});
  const nb::object function =
      nb::module_::import_("functools").attr("partial")(self.attr("__wrapped__"), **kwargs);
  return through(
      [&](Function plain) {
        return custom_function(std::move(plain), rules_for(forms),
                               nb::cast<bool>(self.attr("_only_refine")));
      },
      function, args, nb::kwargs(), forms->results);
}

void bind_custom_function(nb::module_& m) {
  nb::class_<CustomFunction> type(
      m, "custom_function", nb::dynamic_attr(),
      "A function whose derivatives or batching are given by decorating rules with its methods.\n\n"
      "To the rules, keyword arguments and captured arrays are constants. Rules are not exported, "
      "so an imported copy has no derivative, unless they `only_refine` what the ops of `f` give.");
  type.def(
      "__init__",
      [](nb::pointer_and_handle<CustomFunction> self, const nb::callable& function,
         bool only_refine) {
        std::construct_at(self.p);
        name_after(self.h, function);
        self.h.attr("_rules") = nb::dict();
        self.h.attr("_only_refine") = only_refine;
      },
      "f"_a, nb::kw_only(), "only_refine"_a = false);
  type.def("__call__", &call_custom);
  const auto def_rule = [&](const char* name, const char* doc) {
    type.def(
        name,
        [name](nb::handle self, const nb::callable& rule) {
          self.attr("_rules")[name] = rule;
          return nb::borrow(self);  // A rule often has the function's own name.
        },
        "f"_a, doc);
  };
  def_rule("vjp",
           "Takes `f(primals, cotangents, outputs)`, which gives a cotangent for each primal.");
  def_rule("jvp", "Takes `f(primals, tangents)`, which gives a tangent for each output.");
  def_rule("vmap",
           "Takes `f(inputs, axes)`, which gives the outputs for the batch, and their axes.");
}

}  // namespace

void bind_transforms(nb::module_& m) {
  m.def("vmap", &batched, "fun"_a, "in_axes"_a.none() = 0, "out_axes"_a.none() = 0,
        "A function that runs `fun` on each of a batch, as one graph.\n\n"
        "The axes say where the batch lies: an int, None where there is none, or a tree of those "
        "like the arguments or the result.");
  bind_loops(m);
  m.def(
      "checkpoint",
      [](const nb::callable& given) {
        return wrapping(given,
                        [](nb::handle function, const nb::args& args, const nb::kwargs& kwargs) {
                          nb::object form;
                          return through(checkpoint, function, args, kwargs, form);
                        });
      },
      "fun"_a,
      "The same function, but its gradient computes the values inside it again instead of keeping "
      "them.");
  m.def(
      "depends",
      [](nb::handle inputs, nb::handle dependencies) {
        return with_arrays(inputs, depends(only_arrays_in(inputs, "depends: inputs"),
                                           only_arrays_in(dependencies, "depends: dependencies")));
      },
      "inputs"_a, "dependencies"_a, "The values of `inputs`, computed after the dependencies.");
  bind_custom_function(m);
}

}  // namespace ferrule::python
