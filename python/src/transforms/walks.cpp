// The walks over a model's trees that each step of training makes. In Python they would be a
// fifth of the time that it takes to build such a step for ResNet-18.
#include <string>
#include <utility>

#include "runtime.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

using Objects = SmallVector<nb::object, 4>;

bool is_dict(nb::handle tree) { return PyDict_Check(tree.ptr()); }
bool is_branch(nb::handle tree) { return is_dict(tree) || is_list_or_tuple(tree); }

/// Whether the object's type takes a method from `base`.
bool inherits(nb::handle object, nb::handle base, nb::handle method) {
  return object.type().is(base) || nb::getattr(object.type(), method).is(nb::getattr(base, method));
}

/// The keys or places of a branch, and what is there. It is a copy, as a callback may change them.
SmallVector<std::pair<nb::object, nb::object>, 4> entries_of(nb::handle branch) {
  static const nb::handle items = PyUnicode_InternFromString("items");
  SmallVector<std::pair<nb::object, nb::object>, 4> entries;
  if (!is_dict(branch)) {
    for (const nb::handle child : branch)
      entries.push_back({nb::int_(entries.size()), nb::borrow(child)});
  } else if (inherits(branch, reinterpret_cast<PyObject*>(&PyDict_Type), items)) {
    for (const auto [key, child] : nb::borrow<nb::dict>(branch))
      entries.push_back({nb::borrow(key), nb::borrow(child)});
  } else {
    for (const nb::handle entry : call_python(branch.attr(items)))
      entries.push_back({entry[0], entry[1]});
  }
  return entries;
}

/// A branch like `branch`, of what `make(key, child)` gives. A dict becomes a plain one.
template <typename Make>
nb::object remade(nb::handle branch, const Make& make) {
  if (is_dict(branch)) {
    nb::dict made;
    for (const auto& [key, child] : entries_of(branch)) made[key] = make(key, child);
    return made;
  }
  nb::list made;
  for (const auto& [key, child] : entries_of(branch)) made.append(make(key, child));
  return made;
}

/// `trees` has the tree that gives the form, and then the others.
nb::object map_trees(nb::handle function, const Objects& trees, nb::handle is_leaf, int depth) {
  check_tree_depth(depth);
  const nb::handle tree = trees.front();
  if (!is_branch(tree) || (!is_leaf.is_none() && nb::bool_(call_python(is_leaf, tree)))) {
    SmallVector<PyObject*, 5> call{function.ptr()};
    for (const nb::object& leaf : trees) call.push_back(leaf.ptr());
    return from_slot(
        PyObject_Vectorcall(guarded_caller().ptr(), call.data(), call.size(), nullptr));
  }
  nb::object mapped = remade(tree, [&](nb::handle key, const nb::object& child) {
    Objects children{child};
    for (std::size_t i = 1; i < trees.size(); ++i) children.push_back(trees[i][key]);
    return map_trees(function, children, is_leaf, depth + 1);
  });
  if (is_dict(tree) || PyList_CheckExact(tree.ptr())) return mapped;
  const bool has_fields = !PyTuple_CheckExact(tree.ptr()) && nb::hasattr(tree, "_fields");
  return has_fields ? call_python(tree.type(), *mapped) : call_python(tree.type(), mapped);
}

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

}  // namespace

void bind_walks(nb::module_& module) {
  module.def(
      "map_trees",
      [](nb::handle function, nb::handle tree, const nb::tuple& rest, nb::handle is_leaf) {
        Objects trees{nb::borrow(tree)};
        for (const nb::handle other : rest) trees.push_back(nb::borrow(other));
        return map_trees(function, trees, is_leaf, 0);
      },
      "fn"_a, "tree"_a.none(), "rest"_a, "is_leaf"_a.none(), "See `ferrule.utils.tree_map`.");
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
