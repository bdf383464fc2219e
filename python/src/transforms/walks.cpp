// The walks over a model's trees that each step of training makes. In Python they would be a
// fifth of the time that it takes to build such a step for ResNet-18.
#include <string>
#include <utility>

#include "runtime.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

/// What `Module.filter_and_map` gives for the filter of all parameters, or of the trainable ones.
struct ParameterWalk {
  nb::handle module_type;
  nb::handle filter;
  bool leaves_frozen_out;

  [[nodiscard]] nb::object of_module(nb::handle module, int depth) const {
    static const nb::handle no_grad = PyUnicode_InternFromString("_no_grad");
    const nb::object frozen = leaves_frozen_out ? nb::getattr(module, no_grad) : nb::tuple();
    nb::dict kept;
    for (const auto& [key, item] : entries_of(module)) {
      if (is_kept(key, item, frozen) && !is_private(key))
        kept[key] = of_item(key, item, frozen, depth + 1);
    }
    return kept;
  }

  [[nodiscard]] nb::object of_item(nb::handle path, nb::handle item, nb::handle frozen,
                                   int depth) const {
    static const nb::handle method = PyUnicode_InternFromString("filter_and_map");
    check_tree_depth(depth);
    if (as_array(item) != nullptr) return nb::borrow(item);
    if (PyObject_TypeCheck(item.ptr(), reinterpret_cast<PyTypeObject*>(module_type.ptr())) != 0) {
      return inherits(item, module_type, method) ? of_module(item, depth)
                                                 : call_python(item.attr(method), filter);
    }
    const bool needs_paths = nb::len(frozen) != 0;
    return remade(item, [&](nb::handle key, nb::handle child) -> nb::object {
      const nb::object below = needs_paths ? nb::str("{}.{}").format(path, key) : nb::borrow(path);
      return is_kept(below, child, frozen) ? of_item(below, child, frozen, depth + 1) : nb::dict();
    });
  }

  static bool is_private(nb::handle key) {
    return PyUnicode_Check(key.ptr()) && PyUnicode_GET_LENGTH(key.ptr()) != 0 &&
           PyUnicode_READ_CHAR(key.ptr(), 0) == '_';
  }

  static bool is_kept(nb::handle path, nb::handle item, nb::handle frozen) {
    if (as_array(item) == nullptr && !is_dict(item) && !PyList_Check(item.ptr())) return false;
    const int is_frozen = PySequence_Contains(frozen.ptr(), path.ptr());
    if (is_frozen < 0) throw nb::python_error();
    return is_frozen == 0;
  }
};

/// Null unless it is there, in a branch of the same kind as `like`.
nb::object counterpart(nb::handle branch, nb::handle like, nb::handle key) {
  if (is_dict(like) ? !is_dict(branch) : !is_list_or_tuple(branch)) return {};
  PyObject* const item = PyObject_GetItem(branch.ptr(), key.ptr());
  if (item == nullptr) PyErr_Clear();
  return nb::steal(item);
}

bool is_ready(nb::handle gradients, nb::handle parameters, nb::handle state, int depth) {
  check_tree_depth(depth);
  if (!parameters.is_valid() || !state.is_valid()) return false;
  if (const Array* gradient = as_array(gradients)) {
    const Array* parameter = as_array(parameters);
    return parameter != nullptr && parameter->shape() == gradient->shape() && is_dict(state) &&
           PyDict_GET_SIZE(state.ptr()) != 0;
  }
  if (!is_branch(gradients) || is_dict(gradients) != is_dict(state)) return false;
  for (const auto& [key, child] : entries_of(gradients)) {
    if (!is_ready(child, counterpart(parameters, gradients, key),
                  counterpart(state, gradients, key), depth + 1))
      return false;
  }
  return true;
}

/// Appends a pair of a path and a leaf for each leaf. A path loses its first character.
void flatten(nb::handle tree, nb::handle path, nb::handle is_leaf, nb::list& pairs, int depth) {
  check_tree_depth(depth);
  if (!is_branch(tree) || (!is_leaf.is_none() && nb::bool_(call_python(is_leaf, tree)))) {
    return pairs.append(
        nb::make_tuple(from_slot(PyUnicode_Substring(path.ptr(), 1, PY_SSIZE_T_MAX)), tree));
  }
  static const nb::handle dot = PyUnicode_InternFromString(".");
  const nb::object start = from_slot(PyUnicode_Concat(path.ptr(), dot.ptr()));
  for (const auto& [key, child] : entries_of(tree)) {
    const nb::object name = from_slot(PyObject_Format(key.ptr(), nullptr));
    flatten(child, from_slot(PyUnicode_Concat(start.ptr(), name.ptr())), is_leaf, pairs, depth + 1);
  }
}

}  // namespace

void bind_walks(nb::module_& module) {
  module.def(
      "map_trees",
      [](nb::handle function, nb::handle tree, const nb::tuple& rest, nb::handle is_leaf,
         bool with_path, nb::handle path) {
        Objects trees{nb::borrow(tree)};
        for (const nb::handle other : rest) trees.push_back(nb::borrow(other));
        const auto convert = [&](const Objects& leaves, nb::handle own_path) {
          SmallVector<PyObject*, 6> call{function.ptr()};
          if (with_path) call.push_back(own_path.ptr());
          for (const nb::object& leaf : leaves) call.push_back(leaf.ptr());
          return from_slot(
              PyObject_Vectorcall(guarded_caller().ptr(), call.data(), call.size(), nullptr));
        };
        return TreeMap{convert, Subclasses::Followed, is_leaf}.apply(
            trees, with_path ? path : nb::handle());
      },
      "fn"_a, "tree"_a.none(), "rest"_a, "is_leaf"_a.none(), "with_path"_a = false,
      "path"_a = nb::none(), "See `ferrule.utils.tree_map` and `tree_map_with_path`.");
  module.def(
      "flatten_tree",
      [](nb::handle tree, const nb::str& prefix, nb::handle is_leaf) {
        nb::list pairs;
        flatten(tree, prefix, is_leaf, pairs, 0);
        return pairs;
      },
      "tree"_a.none(), "prefix"_a, "is_leaf"_a.none(), "See `ferrule.utils.tree_flatten`.");
  module.def(
      "parameters_of",
      [](const nb::dict& target, const nb::type_object& module_type, nb::handle filter,
         bool trainable) {
        return nb::borrow<nb::dict>(
            ParameterWalk{module_type, filter, trainable}.of_module(target, 0));
      },
      "module"_a, "module_type"_a, "filter_fn"_a, "trainable"_a,
      "A module's parameters. A module below with a `filter_and_map` of its own gets `filter_fn`.");
  module.def(
      "is_ready_to_update",
      [](nb::handle gradients, nb::handle parameters, nb::handle state) {
        return is_branch(gradients) && is_ready(gradients, parameters, state, 0);
      },
      "gradients"_a.none(), "parameters"_a.none(), "state"_a.none(),
      "Whether each gradient has, in its own place, a parameter of its shape and some state.");
}

}  // namespace ferrule::python
