// The Python class `array`, and how it and Dtype cross into C++.
//
// It is a plain CPython type, not a nanobind class: making one then touches no table of instances
// and no garbage collector, which matters when a node must cost under half a microsecond.
#pragma once

#include <nanobind/nanobind.h>

#include <utility>

#include "ferrule/array.h"

namespace ferrule::python {

namespace nb = nanobind;

struct ArrayObject {
  PyObject head;
  /// In-place operators point it at another value, so copy it before releasing the GIL.
  Array value;
  PyObject* weak_references;
};

extern PyTypeObject* array_type;

inline Array& array_in(PyObject* object) { return reinterpret_cast<ArrayObject*>(object)->value; }

/// Null if it is no array.
inline Array* as_array(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), array_type) != 0 ? &array_in(object.ptr()) : nullptr;
}

/// A new reference; null, with the error set, if there is no memory.
PyObject* new_array_object(Array value) noexcept;

/// There is one object for each dtype. The reference is borrowed.
PyObject* dtype_object(Dtype dtype) noexcept;
bool read_dtype(nb::handle object, Dtype& dtype) noexcept;

}  // namespace ferrule::python

namespace nanobind::detail {

template <>
struct type_caster<ferrule::Array> {
  using Value = ferrule::Array;
  static constexpr auto Name = const_name("ferrule.core.array");
  /// Always a reference, so that no container moves the value out of its Python object.
  template <typename T>
  using Cast = Value&;
  template <typename T>
  static constexpr bool can_cast() {
    return true;
  }

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value = ferrule::python::as_array(source);
    return value != nullptr;
  }
  static handle from_cpp(Value array, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return ferrule::python::new_array_object(std::move(array));
  }
  explicit operator Value&() const { return *value; }

  Value* value = nullptr;
};

template <>
struct type_caster<ferrule::Dtype> {
  NB_TYPE_CASTER(ferrule::Dtype, const_name("ferrule.core.Dtype"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return ferrule::python::read_dtype(source, value);
  }
  static handle from_cpp(Value dtype, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    return handle(ferrule::python::dtype_object(dtype)).inc_ref();
  }
};

}  // namespace nanobind::detail
