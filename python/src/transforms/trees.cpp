#include "transforms/trees.h"

#include <structmember.h>

#include "ferrule/error.h"

namespace ferrule::python {
namespace {

nb::handle class_object(PyTypeObject& type) { return reinterpret_cast<PyObject*>(&type); }

/// An OrderedDict keeps its order apart from the order of storage, which is the walks'.
nb::object dict_like(nb::handle branch, const nb::object& items) {
  const bool is_ordered = PyODict_Check(branch.ptr());
  const nb::handle base = class_object(is_ordered ? PyODict_Type : PyDict_Type);
  nb::object made = base.attr("__new__")(branch.type());
  const auto store = is_ordered ? PyODict_SetItem : PyDict_SetItem;
  for (const auto [key, child] : nb::borrow<nb::dict>(items)) {
    if (store(made.ptr(), key.ptr(), child.ptr()) != 0) throw nb::python_error();
  }
  if (is_ordered) {
    for (const nb::handle key : base.attr("__iter__")(branch)) base.attr("move_to_end")(made, key);
  }
  return made;
}

nb::object sequence_like(nb::handle branch, const nb::object& items) {
  if (PyTuple_Check(branch.ptr()))
    return class_object(PyTuple_Type).attr("__new__")(branch.type(), items);
  nb::object made = class_object(PyList_Type).attr("__new__")(branch.type());
  if (PyList_SetSlice(made.ptr(), 0, 0, items.ptr()) != 0) throw nb::python_error();
  return made;
}

/// Those in `__slots__`, and a defaultdict's factory.
void copy_members(nb::handle from, nb::handle to) {
  for (const PyTypeObject* type = Py_TYPE(from.ptr()); type != nullptr; type = type->tp_base) {
    for (PyMemberDef* member = type->tp_members; member != nullptr && member->name != nullptr;
         ++member) {
      if (member->type != T_OBJECT && member->type != T_OBJECT_EX) continue;
      const auto field = [&](nb::handle object) {
        return reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + member->offset);
      };
      Py_XSETREF(*field(to), Py_XNewRef(*field(from)));
    }
  }
}

/// An attribute that mirrors the item of its name does so in the copy too.
void copy_attributes(nb::handle from, nb::handle to) {
  const nb::object attributes = attributes_of(from);
  if (!attributes.is_valid()) return;
  if (attributes.is(from)) {
    if (PyObject_GenericSetDict(to.ptr(), to.ptr(), nullptr) != 0) throw nb::python_error();
    return;
  }
  const nb::object copied = attributes_of(to);
  for (const auto [name, value] : nb::borrow<nb::dict>(attributes)) {
    const bool mirrors = is_dict(from) && value.is(PyDict_GetItem(from.ptr(), name.ptr()));
    copied[name] = mirrors ? nb::handle(PyDict_GetItem(to.ptr(), name.ptr())) : value;
  }
}

/// A shallow copy of a branch of a subclass, with the items of a plain dict or list.
nb::object copy_with(nb::handle branch, const nb::object& items) {
  // A final class, such as a struct sequence, is an extension's and has fields of its own.
  if (PyType_HasFeature(Py_TYPE(branch.ptr()), Py_TPFLAGS_BASETYPE) == 0)
    return PyTuple_Check(branch.ptr()) ? nb::tuple(items) : items;
  nb::object made = is_dict(branch) ? dict_like(branch, items) : sequence_like(branch, items);
  copy_members(branch, made);
  copy_attributes(branch, made);
  return made;
}

void require_arrays(nb::handle tree, const std::string& what, int depth) {
  check_tree_depth(depth);
  if (as_array(tree) != nullptr || tree.is_none() || is_module(tree)) return;
  if (!is_branch(tree))
    throw InvalidArgument(what + " must be arrays, or lists, tuples and dicts of them, but has a " +
                          type_name_of(tree) + ".");
  for (const auto& [key, child] : entries_of(tree, Subclasses::Ignored))
    require_arrays(child, what, depth + 1);
}

}  // namespace

bool is_module(nb::handle tree) {
  static const nb::handle method = PyUnicode_InternFromString("trainable_parameters");
  return is_dict_subclass(tree) && nb::hasattr(tree.type(), method);
}

nb::object attributes_of(nb::handle branch) {
  PyObject* const attributes = PyObject_GenericGetDict(branch.ptr(), nullptr);
  if (attributes == nullptr) PyErr_Clear();
  return nb::steal(attributes);
}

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
  const bool is_plain = subclasses != Subclasses::Followed;
  SmallVector<std::pair<nb::object, nb::object>, 4> entries;
  if (!is_dict(branch)) {
    const nb::object list =
        is_plain ? nb::borrow(branch) : from_slot(PySequence_Fast(branch.ptr(), "not iterable"));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(list.ptr()); ++i)
      entries.push_back({nb::int_(i), nb::borrow(PySequence_Fast_GET_ITEM(list.ptr(), i))});
  } else if (is_plain || inherits(branch, class_object(PyDict_Type), items)) {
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
  if (PyDict_CheckExact(tree.ptr()) || PyList_CheckExact(tree.ptr())) return mapped;
  if (PyTuple_CheckExact(tree.ptr())) return nb::tuple(mapped);
  if (subclasses == Subclasses::Kept) return copy_with(tree, mapped);
  if (is_dict(tree)) return mapped;
  if (subclasses == Subclasses::Ignored)
    return PyList_Check(tree.ptr()) ? mapped : nb::tuple(mapped);
  return nb::hasattr(tree, "_fields") ? call_python(tree.type(), *mapped)
                                      : call_python(tree.type(), mapped);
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
  require_arrays(tree, what, 0);
  return arrays_in(tree);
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
