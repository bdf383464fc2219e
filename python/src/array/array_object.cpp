// The class `array`: making, freeing and copying one, and what is known of it without evaluating.
#include "array/array_object.h"

#include <structmember.h>

#include <array>
#include <cstddef>
#include <memory>

#include "array/from_python.h"
#include "bindings.h"
#include "ferrule/copies.h"
#include "ferrule/error.h"
#include "ferrule/ops/elementwise.h"

namespace ferrule::python {

PyTypeObject* array_type = nullptr;

namespace {

/// Most objects die within an expression, and the next op takes their memory. Under the GIL.
struct {
  std::array<ArrayObject*, 64> objects;
  std::size_t count = 0;
} spare;

ArrayObject* take_object() {
  if (spare.count == 0) return PyObject_New(ArrayObject, array_type);
  ArrayObject* const object = spare.objects[--spare.count];
  PyObject_Init(&object->head, array_type);
  return object;
}

}  // namespace

PyObject* new_array_object(Array value) noexcept {
  return guarded([&]() -> PyObject* {
    // An op that changes nothing returns its operand, whose NumPy views are not this object's.
    Array own = snapshot(std::move(value));
    ArrayObject* object = take_object();
    if (object == nullptr) return nullptr;
    std::construct_at(&object->value, std::move(own));
    object->weak_references = nullptr;
    return &object->head;
  });
}

namespace {

/// Until `__init__` or `__setstate__` has run, the array is False.
PyObject* allocate(PyTypeObject* type, PyObject* /*arguments*/, PyObject* /*keywords*/) {
  return guarded([&] {
    static const auto* const placeholder = new Array(Scalar(false));
    PyObject* object = type->tp_alloc(type, 0);
    if (object != nullptr) std::construct_at(&array_in(object), *placeholder);
    return object;
  });
}

void deallocate(PyObject* self) {
  auto* object = reinterpret_cast<ArrayObject*>(self);
  if (object->weak_references != nullptr) PyObject_ClearWeakRefs(self);
  std::destroy_at(&object->value);
  PyTypeObject* type = Py_TYPE(self);
  if (type == array_type && spare.count < spare.objects.size()) {
    spare.objects[spare.count++] = object;
  } else {
    type->tp_free(self);
  }
  Py_DECREF(type);
}

void make_class(nb::module_& m) {
  static PyMemberDef members[] = {
      {"__weaklistoffset__", T_PYSSIZET, offsetof(ArrayObject, weak_references), READONLY, nullptr},
      {}};
  static char doc[] =
      "A handle on an immutable n-dimensional value, which is computed when it is needed.\n\n"
      "`a += b` and `a[i] = v` point the handle at a new value, and change no other array.";
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(allocate)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                         {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                         {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
                         {Py_tp_members, members},
                         {Py_tp_doc, doc},
                         {}};
  PyType_Spec spec{"ferrule.core.array", sizeof(ArrayObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  PyObject* type = PyType_FromSpec(&spec);
  if (type == nullptr) throw nb::python_error();
  array_type = reinterpret_cast<PyTypeObject*>(type);
  m.attr("array") = nb::handle(type);
}

/// Holds an array that came from anything with `__mlx_array__`.
struct ArrayLike {
  Array value;
};

constexpr const char* array_api_version = "2025.12";

nb::object namespace_of(nb::handle /*self*/, nb::handle version) {
  if (!version.is_none() && !version.equal(nb::str(array_api_version)))
    throw InvalidArgument(std::string("The only api_version of the array API is ") +
                          array_api_version + ".");
  return nb::module_::import_("ferrule.core");
}

}  // namespace

void bind_array(nb::module_& m) {
  make_class(m);
  // nanobind gives a function named `__init__` the duties of its own classes' constructors.
  const nb::object initialize = nb::cpp_function(
      [](Array& self, nb::handle value, std::optional<Dtype> dtype) {
        self = copy(to_array(value, dtype));
      },
      nb::is_method(), "val"_a, "dtype"_a = nb::none(),
      nb::sig("def __init__(self, val: object, dtype: ferrule.core.Dtype | None = None) -> None"),
      "Copies a number, nested lists, an array, or a buffer such as a NumPy array.\n\n"
      "Without a dtype, ints give int32 (or int64 if they need it), floats and float64 give "
      "float32, and complex numbers give complex64.");
  m.attr("array").attr("__init__") = initialize;
  m.def("asarray", &as_an_array, "a"_a, "dtype"_a = nb::none(), nb::kw_only(),
        "copy"_a = nb::none(),
        "As `array`, but it shares another library's CUDA memory. With `copy=False`, anything that "
        "would need a copy is an error.");

  def_property(
      "shape",
      [](const Array& a) { return nb::typed<nb::tuple, int, nb::ellipsis>(to_tuple(a.shape())); },
      "The size of each axis.");
  def_property(
      "dtype", [](const Array& a) { return a.dtype(); }, "The type of the elements.");
  // Not through the shape, whose sizes a shapeless function must not read.
  def_property(
      "ndim", [](const Array& a) { return a.strides().size(); }, "The number of axes.");
  def_property(
      "size", [](const Array& a) { return a.size(); }, "The number of elements.");
  def_property(
      "itemsize", [](const Array& a) { return a.itemsize(); }, "The bytes of one element.");
  def_property(
      "nbytes", [](const Array& a) { return a.nbytes(); }, "The bytes of all the elements.");

  m.attr("__array_api_version__") = array_api_version;
  m.def(
      "__array_namespace_info__",
      [] {
        return call_python(nb::module_::import_("ferrule._array_api").attr("ArrayNamespaceInfo"));
      },
      "The devices, dtypes and capabilities, as the Python array API standard has them.");
  def_method("__array_namespace__", &namespace_of, "api_version"_a = nb::none(),
             "The module whose functions take this array.");
  nb::class_<ArrayLike>(
      m, "ArrayLike",
      "An array, or an object whose `__mlx_array__` gives one. Ops take such objects as operands.")
      .def(
          "__init__",
          [](ArrayLike* self, OperandArgument value) {
            std::construct_at(self, ArrayLike{value.array()});
          },
          "value"_a)
      .def("__mlx_array__", [](const ArrayLike& self) { return self.value; });
  def_method("__copy__", [](const Array& a) { return copy(a); });
  def_method(
      "__deepcopy__", [](const Array& a, nb::handle /*memo*/) { return copy(a); }, "memo"_a.none());
}

}  // namespace ferrule::python
