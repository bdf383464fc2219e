#include "transforms/trees.h"

#include "ferrule/error.h"

namespace ferrule::python {

void check_tree_depth(int depth) {
  // Shallow enough for a thread's stack.
  constexpr int deepest = 1000;
  if (depth <= deepest) return;
  throw InvalidArgument("The lists, tuples and dicts contain themselves, or are nested more than " +
                        std::to_string(deepest) + " deep.");
}

bool inherits(nb::handle object, nb::handle base, nb::handle method) {
  return object.type().is(base) || nb::getattr(object.type(), method).is(nb::getattr(base, method));
}

SmallVector<std::pair<nb::object, nb::object>, 4> entries_of(nb::handle branch,
                                                             Subclasses subclasses) {
  static const nb::handle items = PyUnicode_InternFromString("items");
  const bool is_plain = subclasses == Subclasses::Ignored;
  SmallVector<std::pair<nb::object, nb::object>, 4> entries;
  if (!is_dict(branch)) {
    const nb::object list =
        is_plain ? nb::borrow(branch) : from_slot(PySequence_Fast(branch.ptr(), "not iterable"));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(list.ptr()); ++i)
      entries.push_back({nb::int_(i), nb::borrow(PySequence_Fast_GET_ITEM(list.ptr(), i))});
  } else if (is_plain || inherits(branch, reinterpret_cast<PyObject*>(&PyDict_Type), items)) {
    for (const auto [key, child] : nb::borrow<nb::dict>(branch))
      entries.push_back({nb::borrow(key), nb::borrow(child)});
  } else {
    for (const nb::handle entry : call_python(branch.attr(items)))
      entries.push_back({entry[0], entry[1]});
  }
  return entries;
}

nb::object TreeMap::apply(const Objects& trees, nb::handle path, int depth) const {
  check_tree_depth(depth);
  const nb::handle tree = trees.front();
  if (!is_branch(tree) || (!is_leaf.is_none() && nb::bool_(call_python(is_leaf, tree))))
    return convert(trees, path);
  const auto of_child = [&](nb::handle key, const nb::object& child) {
    Objects children{child};
    for (std::size_t i = 1; i < trees.size(); ++i) children.push_back(trees[i][key]);
    if (!path.is_valid()) return apply(children, path, depth + 1);
    return apply(children, nb::bool_(path) ? nb::str("{}.{}").format(path, key) : nb::str(key),
                 depth + 1);
  };
  nb::object mapped = remade(tree, of_child, subclasses);
  if (is_dict(tree) || PyList_CheckExact(tree.ptr())) return mapped;
  if (PyTuple_CheckExact(tree.ptr())) return nb::tuple(mapped);
  if (subclasses == Subclasses::Followed) {
    return nb::hasattr(tree, "_fields") ? call_python(tree.type(), *mapped)
                                        : call_python(tree.type(), mapped);
  }
  if (PyList_Check(tree.ptr())) return mapped;
  return nb::hasattr(tree, "_make") ? call_python(tree.attr("_make"), mapped) : nb::tuple(mapped);
}

void collect_arrays(nb::handle tree, Arrays& arrays, int depth) {
  check_tree_depth(depth);
  if (is_list_or_tuple(tree)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(tree.ptr()); ++i)
      collect_arrays(PySequence_Fast_GET_ITEM(tree.ptr(), i), arrays, depth + 1);
  } else if (PyDict_Check(tree.ptr())) {
    PyObject* value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(tree.ptr(), &place, nullptr, &value) != 0;)
      collect_arrays(value, arrays, depth + 1);
  } else if (const Array* array = as_array(tree)) {
    arrays.push_back(*array);
  }
}

Arrays arrays_in(nb::handle tree) {
  Arrays arrays;
  collect_arrays(tree, arrays);
  return arrays;
}

Arrays only_arrays_in(nb::handle tree, const std::string& what) {
  Arrays arrays;
  map_leaves(tree, [&](nb::handle leaf) {
    if (const Array* array = as_array(leaf)) {
      arrays.push_back(*array);
    } else if (!leaf.is_none()) {
      throw InvalidArgument(what +
                            " must be arrays, or lists, tuples and dicts of them, but has a " +
                            type_name_of(leaf) + ".");
    }
    return nb::none();
  });
  return arrays;
}

nb::object with_arrays(nb::handle tree, Arrays::const_iterator& next) {
  return map_leaves(tree, [&](nb::handle leaf) {
    return as_array(leaf) != nullptr ? nb::cast(*next++) : nb::borrow(leaf);
  });
}

nb::object skeleton_of(nb::handle tree) {
  const nb::object blank = nb::cast(Array(false));
  return map_leaves(
      tree, [&](nb::handle leaf) { return as_array(leaf) != nullptr ? blank : nb::borrow(leaf); });
}

}  // namespace ferrule::python
