// `a[...]`, iteration, and the functions that index. See Note [Slots].
#include <algorithm>
#include <vector>

#include "array/from_python.h"
#include "bindings.h"
#include "ferrule/copies.h"
#include "ferrule/error.h"

#include "ferrule/ops/indexing.h"

namespace ferrule::python {
namespace {

using Indices = SmallVector<Index, 6>;

/// Anything with `__index__`. One too large for 64 bits is clamped, and so is still out of range.
std::optional<std::int64_t> read_integer(PyObject* object) {
  if (!PyLong_Check(object) && PyIndex_Check(object) == 0) return std::nullopt;
  const Py_ssize_t value = PyNumber_AsSsize_t(object, nullptr);
  if (value != -1 || PyErr_Occurred() == nullptr) return value;
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
  PyErr_Clear();  // Every NumPy array has `__index__`, which most refuse.
  return std::nullopt;
}

std::optional<std::int64_t> read_bound(PyObject* bound) {
  if (bound == Py_None) return std::nullopt;
  if (const auto value = read_integer(bound)) return value;
  throw InvalidArgument("index: slice indices must be integers or None, not " +
                        type_name_of(bound) + ".");
}

/// A flat list of integers stays one, so that they are checked against the axis.
Index read_list(nb::handle list) {
  std::vector<std::int64_t> values;
  for (const nb::handle item : nb::tuple(list)) {
    const auto value = PyBool_Check(item.ptr()) || as_array(item) != nullptr
                           ? std::nullopt
                           : read_integer(item.ptr());
    if (!value) return to_array(list);
    values.push_back(*value);
  }
  return values;
}

Index read_index(PyObject* object) {
  if (PySlice_Check(object)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(object);
    return Slice{read_bound(slice->start), read_bound(slice->stop),
                 read_bound(slice->step).value_or(1)};
  }
  if (object == Py_Ellipsis) return Ellipsis{};
  if (object == Py_None) return NewAxis{};
  if (PyBool_Check(object)) return Array(object == Py_True);
  if (const Array* array = as_array(object)) return *array;
  if (const auto value = read_integer(object)) return *value;
  if (PyList_Check(object)) return read_list(object);
  if (PyObject_CheckBuffer(object) != 0) {
    // As in MLX, a NumPy array may be a mask and nothing else.
    Array mask = copy_of_buffer(object);
    if (mask.dtype() == Dtype::Bool) return mask;
  }
  throw InvalidArgument("Cannot index an array with a " + type_name_of(object) +
                        ". Use integers, slices, None, ..., lists or ferrule arrays.");
}

Indices read_indices(PyObject* key) {
  Indices indices;
  if (!PyTuple_Check(key)) {
    indices.push_back(read_index(key));
    return indices;
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(key); ++i)
    indices.push_back(read_index(PyTuple_GET_ITEM(key, i)));
  return indices;
}

/// An op may wait for the value of a mask, and then must not hold the GIL.
bool has_mask(const Indices& indices) {
  return std::ranges::any_of(indices, [](const Index& index) {
    const Array* mask = std::get_if<Array>(&index);
    return mask != nullptr && mask->dtype() == Dtype::Bool;
  });
}

/// Calls `op(a, indices, value)`. Without the GIL it gets handles that no thread can point
/// elsewhere.
template <typename Op>
Array subscripted(const Array& a, const Indices& indices, const ArrayOrScalar& value,
                  const Op& op) {
  const std::span<const Index> all(indices.data(), indices.size());
  if (!has_mask(indices)) return op(a, all, value);
  const Array held = a;  // NOLINT(performance-unnecessary-copy-initialization)
  const std::optional<Array> update =
      value.array() != nullptr ? std::optional(*value.array()) : std::nullopt;
  const ReleasedGil released;
  return op(held, all, update ? ArrayOrScalar(*update) : value);
}

Array items_of(const Array& a, PyObject* key) {
  return subscripted(
      a, read_indices(key), false,
      [](const Array& x, auto indices, const auto& /*value*/) { return get_items(x, indices); });
}

PyObject* get_item(PyObject* self, PyObject* key) {
  return guarded([&] { return new_array_object(items_of(array_in(self), key)); });
}

void assign(Array& a, nb::handle key, const ArrayOrScalar& value) {
  Array result = subscripted(
      a, read_indices(key.ptr()), value,
      [](const Array& x, auto indices, const auto& items) { return set_items(x, indices, items); });
  if (result.node() != a.node()) a = snapshot(std::move(result));  // It may be `value` itself.
}

/// Whether only the running expression refers to it.
bool is_temporary(PyObject* object) {
#if PY_VERSION_HEX >= 0x030E0000
  // The interpreter borrows a local variable's reference, so its count too may be 1.
  return PyUnstable_Object_IsUniqueReferencedTemporary(object) != 0;
#else
  return Py_REFCNT(object) == 1;
#endif
}

/// Compiled callers, such as Cython's code, pass a variable's only reference.
bool is_running_assignment() {
  const nb::handle frame(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  if (!frame.is_valid()) return false;
  const nb::object code = frame.attr("f_code").attr("co_code")[frame.attr("f_lasti")];
  const nb::object name = nb::module_::import_("opcode").attr("opname")[code];
  return name.equal(nb::str("STORE_SUBSCR")) || name.equal(nb::str("STORE_SLICE"));
}

[[noreturn]] void refuse_lost_assignment() {
  throw nb::type_error(
      "This assignment would be lost: it goes to a temporary array, and a slice, transpose or "
      "reshape is no view of its source. Index once, as in a[i, j] = v for a[i][j] = v, or give "
      "the temporary a name, assign to that, and store it back.");
}

void assign_object(PyObject* self, PyObject* key, PyObject* value) {
  Array& a = array_in(self);
  if (value == nullptr) throw nb::type_error("The elements of an array cannot be deleted.");
  if (is_list_or_tuple(value)) return assign(a, key, to_array(value, a.dtype()));
  assign(a, key, Operand(value, self));
}

int set_item(PyObject* self, PyObject* key, PyObject* value) {
  return guarded<-1>([&] {
    assign_object(self, key, value);
    if (is_temporary(self) && is_running_assignment()) refuse_lost_assignment();
    return 0;
  });
}

std::int64_t length_of(const Array& a) {
  if (a.ndim() == 0) throw nb::type_error("A 0-dimensional array has no length and no items.");
  return a.shape().front();
}

struct ArrayIterator {
  Array array;
  std::int64_t length;
  std::int64_t next = 0;
};

struct ArrayAt {
  Array array;
  std::optional<Indices> indices;
};

void def_update(nb::class_<ArrayAt>& type, const char* name, Update update, const char* doc) {
  type.def(
      name,
      [update](const ArrayAt& at, OperandArgument value) {
        if (!at.indices)
          throw InvalidArgument("at: an index must come first, as in a.at[0].add(1).");
        const Operand operand(value.object, nb::cast(at.array));
        return subscripted(at.array, *at.indices, operand,
                           [&](const Array& x, auto indices, const auto& items) {
                             return update_items(x, indices, update, items);
                           });
      },
      "value"_a, doc);
}

void bind_updates(nb::module_& m) {
  nb::class_<ArrayAt> type(
      m, "ArrayAt",
      "Chosen elements, whose updates give a new array. Every repeat of an index counts.");
  type.def(
      "__getitem__",
      [](const ArrayAt& at, nb::handle key) {
        return ArrayAt{at.array, read_indices(key.ptr())};
      },
      "indices"_a.none());
  def_update(type, "add", Update::Add, "With the value added to them.");
  def_update(type, "subtract", Update::Subtract, "With the value taken from them.");
  def_update(type, "multiply", Update::Multiply, "With them multiplied by the value.");
  def_update(type, "divide", Update::Divide, "With them divided by the value.");
  def_update(type, "maximum", Update::Maximum, "With them raised to the value.");
  def_update(type, "minimum", Update::Minimum, "With them lowered to the value.");
  def_property(
      "at",
      [](const Array& a) {
        return ArrayAt{snapshot(a), std::nullopt};
      },
      "`a.at[i].add(v)` is a new array, in which every repeat of an index has counted.");
}

void bind_protocols(nb::module_& m) {
  nb::class_<ArrayIterator>(m, "ArrayIterator", "Goes along the first axis of an array.")
      .def("__iter__", [](nb::handle_t<ArrayIterator> self) { return self; })
      .def("__next__", [](ArrayIterator& self) {
        if (self.next == self.length) throw nb::stop_iteration();
        return get_items(self.array, {self.next++});
      });
  def_method("__iter__", [](const Array& a) { return ArrayIterator{a, length_of(a)}; });
  def_method("__len__", &length_of);
  def_method(
      "__getitem__", [](const Array& a, nb::handle key) { return items_of(a, key.ptr()); },
      "key"_a.none());
  def_method(
      "__setitem__",
      [](nb::handle self, nb::handle key, nb::handle value) {
        if (as_array(self) == nullptr) throw nb::type_error("self must be an array.");
        assign_object(self.ptr(), key.ptr(), value.ptr());
        if (is_temporary(self.ptr())) refuse_lost_assignment();
      },
      "key"_a.none(), "value"_a);
  array_type->tp_as_mapping->mp_subscript = get_item;
  array_type->tp_as_mapping->mp_ass_subscript = set_item;
}

}  // namespace

void bind_subscripts(nb::module_& m) {
  bind_protocols(m);
  bind_updates(m);
  m.def(
      "take",
      [](const Array& a, nb::handle indices, std::optional<int> axis, StreamArgument s) {
        if (const Array* array = as_array(indices)) return take(a, *array, axis, s);
        return take(a, to_integer(indices), axis, s);
      },
      "a"_a, "indices"_a, "axis"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "Picks elements along an axis, or from the flat array, by an integer or an array of them.\n\n"
      "The axes of `indices` take the place of `axis`. An index out of range in an array gives "
      "NaN for floats, and otherwise an `IndexError` when the result is evaluated.");
  m.def(
      "take_along_axis",
      [](const Array& a, const Array& indices, std::optional<int> axis, StreamArgument s) {
        return take_along_axis(a, indices, axis, s);
      },
      "a"_a, "indices"_a, "axis"_a.none() = -1, nb::kw_only(), stream_keyword(),
      "Picks along `axis` with separate indices for each place on the other axes, which "
      "broadcast.");
  m.def(
      "put_along_axis",
      [](const Array& a, const Array& indices, OperandArgument values, std::optional<int> axis,
         StreamArgument s) { return put_along_axis(a, indices, Operand(values.object), axis, s); },
      "a"_a, "indices"_a, "values"_a, "axis"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "A new array with `values` at the places that `take_along_axis` reads.");
  m.def(
      "slice",
      [](const Array& a, const Array& starts, AxesArgument axes, ShapeArgument sizes,
         StreamArgument s) { return slice(a, starts, axes.axes(), sizes, s); },
      "a"_a, "start_indices"_a, "axes"_a, "slice_size"_a, nb::kw_only(), stream_keyword(),
      "The block of shape `slice_size` whose starts on `axes` are in an array, and are 0 "
      "elsewhere.");
  m.def(
      "slice_update",
      [](const Array& a, const Array& update, const Array& starts, AxesArgument axes,
         StreamArgument s) { return slice_update(a, update, starts, axes.axes(), s); },
      "a"_a, "update"_a, "start_indices"_a, "axes"_a, nb::kw_only(), stream_keyword(),
      "A new array with `update` written over the block that `slice` reads.");
}

}  // namespace ferrule::python
