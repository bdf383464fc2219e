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

nb::object map_leaves(nb::handle tree, const std::function<nb::object(nb::handle)>& convert,
                      int depth) {
  check_tree_depth(depth);
  if (PyDict_Check(tree.ptr())) {
    nb::dict result;
    for (const auto [key, value] : nb::borrow<nb::dict>(tree))
      result[key] = map_leaves(value, convert, depth + 1);
    return result;
  }
  if (!is_list_or_tuple(tree)) return convert(tree);
  nb::list items;
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(tree.ptr()); ++i)
    items.append(map_leaves(PySequence_Fast_GET_ITEM(tree.ptr(), i), convert, depth + 1));
  if (PyList_Check(tree.ptr())) return items;
  if (!PyTuple_CheckExact(tree.ptr()) && nb::hasattr(tree, "_make"))
    return call_python(tree.attr("_make"), items);
  return nb::tuple(items);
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
