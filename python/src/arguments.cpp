#include "arguments.h"

#include <algorithm>
#include <string>

#include "array/from_python.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

int clamped(std::int64_t value) {
  return static_cast<int>(std::clamp<std::int64_t>(value, INT32_MIN, INT32_MAX));
}

}  // namespace

std::string type_name_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

bool is_one_integer(nb::handle object) {
  const Array* array = as_array(object);
  return array != nullptr ? array->ndim() == 0 : PySequence_Check(object.ptr()) == 0;
}

std::int64_t to_integer(nb::handle object) {
  if (!PyLong_Check(object.ptr())) {
    const Array* array = as_array(object);
    if (array != nullptr && array->size() == 1 && is_integer(array->dtype()))
      return to_integer(object.attr("item")());
  }
  const std::int64_t value = PyLong_AsLongLong(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return value;
}

int to_axis(nb::handle object) { return clamped(to_integer(object)); }

nb::tuple to_tuple(const Shape& shape) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(shape.size())));
  if (!tuple.is_valid()) throw nb::python_error();
  for (std::size_t i = 0; i < shape.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(shape[i]).release().ptr());
  }
  return tuple;
}

Shape ShapeArgument::integers() const {
  Shape values;
  if (PyTuple_Check(object.ptr())) {
    for (const nb::handle item : nb::borrow<nb::tuple>(object)) values.push_back(to_integer(item));
  } else if (PyLong_Check(object.ptr()) || is_one_integer(object)) {
    values.push_back(to_integer(object));
  } else if (as_array(object) != nullptr) {
    return ShapeArgument{object.attr("tolist")()}.integers();
  } else {
    return ShapeArgument{nb::tuple(object)}.integers();
  }
  return values;
}

Axes AxesArgument::axes() const {
  Axes axes;
  for (const std::int64_t axis : ShapeArgument{object}.integers()) axes.push_back(clamped(axis));
  return axes;
}

Array OperandArgument::array() const {
  if (const Array* array = as_array(object)) return *array;
  if (const std::optional<Scalar> number = read_number(object)) return array_of(*number);
  return copy_of_buffer(object);
}

bool Operand::accepts(nb::handle object) {
  PyObject* raw = object.ptr();
  return PyLong_Check(raw) || PyFloat_CheckExact(raw) || PyObject_CheckBuffer(raw) != 0 ||
         PyFloat_Check(raw) || PyComplex_Check(raw) || offers_elements(object);
}

void Operand::convert(nb::handle object, nb::handle beside) {
  const Array* other = as_array(beside);
  if (other != nullptr && is_inexact(other->dtype()) && PyLong_CheckExact(object.ptr())) {
    // It may pass 64 bits.
    scalar_ = PyLong_AsDouble(object.ptr());
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    return;
  }
  if (const std::optional<Scalar> number = read_number(object)) {
    scalar_ = *number;
    return;
  }
  array_ = &copied_.emplace(other != nullptr && !is_array_like(object)
                                ? copy_of_buffer(object, other->dtype())
                                : copy_of_buffer(object));
}

}  // namespace ferrule::python
