// What a decoder's modules do some thousand times a token, without Python's help.
#include "ferrule/fast.h"
#include "runtime.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

/// What the usual lookup and then `Module.__getattr__` give.
PyObject* attribute_or_item(PyObject* module, PyObject* name) {
  PyObject* const item = PyDict_GetItem(module, name);
  if (item == nullptr) return PyObject_GenericGetAttr(module, name);
  nb::object held = nb::borrow(item);
  const nb::object attributes = attributes_of(module);
  const bool is_hidden =
      _PyType_Lookup(Py_TYPE(module), name) != nullptr ||
      (attributes.is_valid() && PyDict_GetItem(attributes.ptr(), name) != nullptr);
  if (is_hidden) {
    PyObject* const attribute = PyObject_GenericGetAttr(module, name);
    if (attribute != nullptr || PyErr_ExceptionMatches(PyExc_AttributeError) == 0) return attribute;
    PyErr_Clear();
  }
  return held.release().ptr();
}

/// Python sets the slots anew if one of these methods is assigned later.
void shorten_lookups(const nb::type_object& subclass, const nb::type_object& module_type) {
  auto* const type = reinterpret_cast<PyTypeObject*>(subclass.ptr());
  const auto has_that_of = [&](nb::handle base, const char* method) {
    return nb::getattr(subclass, method).is(nb::getattr(base, method));
  };
  const nb::handle dict = reinterpret_cast<PyObject*>(&PyDict_Type);
  if (PyType_IsSubtype(type, &PyDict_Type) == 0 || !has_that_of(dict, "__getitem__") ||
      !has_that_of(dict, "__contains__"))
    return;
  type->tp_as_mapping->mp_subscript = PyDict_Type.tp_as_mapping->mp_subscript;
  type->tp_as_sequence->sq_contains = PyDict_Type.tp_as_sequence->sq_contains;
  if (has_that_of(module_type, "__getattr__") && has_that_of(dict, "__getattribute__"))
    type->tp_getattro = attribute_or_item;
  PyType_Modified(type);
}

}  // namespace

void bind_module_lookup(nb::module_& module) {
  module.def(
      "linear",
      [](const Array& x, const Array& weight, const std::optional<Array>& bias) {
        return fast::linear(x, weight, bias);
      },
      "x"_a, "weight"_a, "bias"_a.none(), "x @ weight.T + bias, as one node.");
  module.def("shorten_lookups", &shorten_lookups, "subclass"_a, "module_type"_a,
             "Makes a subclass of `Module` find its items in C, unless it has its own ways to.");
}

}  // namespace ferrule::python
