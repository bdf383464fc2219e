// Derivatives of functions over trees.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "ferrule/error.h"
#include "ferrule/transforms.h"
#include "transforms/lent_tree.h"

namespace ferrule::python {
namespace {

/// The arguments that a derivative is taken by.
class Choice {
 public:
  Choice(std::string op, nb::handle numbers, nb::handle names) : op_(std::move(op)) {
    if (nb::isinstance<nb::str>(names)) {
      names_.push_back(nb::cast<std::string>(names));
    } else if (!nb::try_cast(names, names_)) {
      throw nb::type_error("argnames must be a string or a sequence of them.");
    }
    numbers_ = !numbers.is_none() ? ShapeArgument{numbers}.integers()
               : names_.empty()   ? Shape{0}
                                  : Shape{};
    std::sort(numbers_.begin(), numbers_.end());
    if (numbers_.empty() && names_.empty()) refuse("it needs an argument, by argnums or argnames.");
    if (std::adjacent_find(numbers_.begin(), numbers_.end()) != numbers_.end() ||
        (!numbers_.empty() && numbers_[0] < 0))
      refuse("argnums must be distinct and not negative, but are " + to_string(numbers_) + ".");
  }

  /// As MLX gives gradients: one tree, a tuple of them, or with names a pair of that and a dict.
  [[nodiscard]] nb::object tree_of(const nb::args& args, const nb::kwargs& kwargs) const {
    nb::list trees;
    for (const std::int64_t number : numbers_) {
      if (static_cast<std::size_t>(number) >= args.size())
        refuse("argument " + std::to_string(number) + " is chosen, but the call has " +
               std::to_string(args.size()) + ".");
      if (as_array(args[number]) == nullptr)
        only_arrays_in(args[number], op_ + ": argument " + std::to_string(number));
      trees.append(args[number]);
    }
    nb::object positional = numbers_.empty()       ? nb::none()
                            : numbers_.size() == 1 ? nb::object(trees[0])
                                                   : nb::tuple(trees);
    if (names_.empty()) return positional;
    nb::dict named;
    for (const std::string& name : names_) {
      if (!kwargs.contains(name.c_str()))
        refuse("the keyword argument '" + name + "' is chosen, but the call lacks it.");
      only_arrays_in(kwargs[name.c_str()], op_ + ": the argument '" + name + "'");
      named[name.c_str()] = kwargs[name.c_str()];
    }
    return nb::make_tuple(positional, named);
  }

  /// Calls the function with those arguments taken from `tree_of`'s tree, with other arrays.
  /// `form` becomes that tree as it was before the call.
  [[nodiscard]] nb::object call(nb::handle function, const nb::args& args, const nb::kwargs& kwargs,
                                const nb::object& given, const Arrays& primals,
                                nb::object& form) const {
    const LentTree lent(given, primals);
    const nb::object& tree = lent.copy();
    // The function comes first.
    Objects positional{nb::borrow(function)};
    for (const nb::handle argument : args) positional.push_back(nb::borrow(argument));
    const nb::object trees = names_.empty() ? tree : nb::object(tree[0]);
    for (std::size_t i = 0; i < numbers_.size(); ++i)
      positional[1 + numbers_[i]] = numbers_.size() == 1 ? trees : nb::object(trees[i]);
    const nb::object named = names_.empty()
                                 ? nb::object(kwargs)
                                 : from_slot(PyNumber_Or(kwargs.ptr(), nb::object(tree[1]).ptr()));
    SmallVector<PyObject*, 8> pointers;
    for (const nb::object& object : positional) pointers.push_back(object.ptr());
    nb::object result = from_slot(PyObject_VectorcallDict(guarded_caller().ptr(), pointers.data(),
                                                          pointers.size(), named.ptr()));
    form = lent.write_back();
    return result;
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw InvalidArgument(op_ + ": " + cause);
  }

 private:
  std::string op_;
  Shape numbers_;
  std::vector<std::string> names_;
};

template <bool GivesValue>
Wrapper gradient_of(const nb::callable& given, nb::handle numbers, nb::handle names) {
  return wrapping(given, [choice = Choice("grad", numbers, names)](
                             nb::handle function, const nb::args& args, const nb::kwargs& kwargs) {
    const nb::object tree = choice.tree_of(args, kwargs);
    nb::object value;
    nb::object form;
    const auto loss = [&](const Arrays& primals) {
      value = choice.call(function, args, kwargs, tree, primals, form);
      const Array* first =
          as_array(is_list_or_tuple(value) && nb::len(value) > 0 ? nb::object(value[0]) : value);
      if (first == nullptr)
        choice.refuse("the function must return an array, or a tuple that starts with one, not a " +
                      type_name_of(value) + ".");
      return Arrays{*first};
    };
    const Arrays found = value_and_grad(loss)(arrays_in(tree)).second;
    const nb::object gradients = with_arrays(form, found);
    if (GivesValue) return nb::object(nb::make_tuple(value, gradients));
    if (as_array(value) == nullptr)
      choice.refuse("the function must return one array. For more, use value_and_grad.");
    return nb::object(gradients);
  });
}

/// The result has the output's tree, and at each of its leaves the input's tree, `depth` times
/// over.
Wrapper jacobian_of(const std::string& op, Function (*transform)(Function), int depth,
                    const nb::callable& given, nb::handle numbers) {
  return wrapping(given, [=, choice = Choice(op, numbers, nb::tuple())](
                             nb::handle function, const nb::args& args, const nb::kwargs& kwargs) {
    nb::object tree = choice.tree_of(args, kwargs);
    nb::object form;
    const Arrays blocks = transform([&](const Arrays& primals) {
      form = choice.call(function, args, kwargs, tree, primals, tree);
      return only_arrays_in(form, op + ": the function's result");
    })(arrays_in(tree));
    for (int level = 0; level < depth; ++level)
      form = map_leaves(form, [&](nb::handle leaf) { return leaf.is_none() ? nb::none() : tree; });
    return with_arrays(form, blocks);
  });
}

template <auto Transform>
std::pair<Arrays, Arrays> product(const nb::callable& function, nb::handle primals,
                                  nb::handle vectors) {
  const nb::tuple trees = is_list_or_tuple(primals) ? nb::tuple(primals) : nb::make_tuple(primals);
  const auto call = [&](const Arrays& given) {
    const LentTree lent(trees, given);
    const nb::object result = call_python(function, *lent.copy());
    static_cast<void>(lent.write_back());
    return only_arrays_in(result, "The function's result");
  };
  return Transform(call, only_arrays_in(trees, "The primals"),
                   only_arrays_in(vectors, "The tangents or cotangents"));
}

}  // namespace

void bind_differentiation(nb::module_& m) {
  const auto numbers = "argnums"_a = nb::none();
  const auto names = "argnames"_a = nb::tuple();
  m.def("value_and_grad", &gradient_of<true>, "fun"_a, numbers, names,
        "A function that gives the result of `fun` and its gradient by the chosen arguments, which "
        "may be trees; by default by the first.\n\n"
        "The result is one number, or a tuple that starts with it.");
  m.def("grad", &gradient_of<false>, "fun"_a, numbers, names,
        "As `value_and_grad`, but it gives only the gradient.");
  m.def("vjp", &product<vjp>, "fun"_a, "primals"_a, "cotangents"_a,
        "The outputs of `fun(*primals)`, and the cotangents times its Jacobian, as two lists.");
  m.def("jvp", &product<jvp>, "fun"_a, "primals"_a, "tangents"_a,
        "The outputs of `fun(*primals)`, and its Jacobian times the tangents, as two lists.");
  const auto def_jacobian = [&](const char* name, Function (*transform)(Function), int depth,
                                const char* doc) {
    m.def(
        name,
        [=](const nb::callable& function, nb::handle chosen) {
          return jacobian_of(name, transform, depth, function, chosen);
        },
        "fun"_a, "argnums"_a = 0, doc);
  };
  def_jacobian("jacfwd", jacfwd, 1,
               "A function that gives the Jacobian, whose shape is the output's and then the "
               "input's. It suits few inputs.");
  def_jacobian("jacrev", jacrev, 1, "As `jacfwd`, but it suits few outputs.");
  def_jacobian("hessian", hessian, 2,
               "A function that gives the second derivatives: the Jacobian of the Jacobian.");
}

}  // namespace ferrule::python
