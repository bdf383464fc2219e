#include "array/from_python.h"

#include <cstring>
#include <vector>

#include "arguments.h"
#include "array/dlpack.h"
#include "array/foreign_buffer.h"
#include "ferrule/copies.h"
#include "ferrule/error.h"
#include "ferrule/ops/elementwise.h"
#include "ferrule/ops/shapes.h"
#include "gil.h"

namespace ferrule::python {
namespace {

Scalar read_integer(PyObject* object) {
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow == 0) return value;
  const std::uint64_t large = PyLong_AsUnsignedLongLong(object);
  if (PyErr_Occurred() == nullptr) return large;
  PyErr_Clear();
  throw InvalidArgument("An integer does not fit in 64 bits. Pass it as a float.");
}

[[noreturn]] void refuse_type(nb::handle object) {
  throw InvalidArgument("Invalid type " + type_name_of(object) +
                        " where an array or a number is needed. ferrule.core.array converts nested "
                        "lists of numbers.");
}

[[noreturn]] void refuse_ragged() {
  throw InvalidArgument(
      "array: the lists are non-uniform. Those at one depth must have one length.");
}

/// JAX's arrays have the protocol, but refuse it on a GPU and for bfloat16.
bool gives_buffer(nb::handle object) {
  if (as_array(object) != nullptr || PyObject_CheckBuffer(object.ptr()) == 0) return false;
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return is_numpy_bfloat16(object);
  }
  PyBuffer_Release(&view);
  return true;
}

/// The numbers of nested lists, in row-major order.
class NestedNumbers {
 public:
  explicit NestedNumbers(nb::handle lists) {
    for (PyObject* level = lists.ptr(); is_list_or_tuple(level);) {
      check_depth(shape_.size());
      shape_.push_back(PySequence_Fast_GET_SIZE(level));
      if (shape_.back() == 0) break;
      level = PySequence_Fast_GET_ITEM(level, 0);
    }
  }

  static void check_depth(std::size_t depth) {
    if (depth >= max_rank) {
      throw InvalidArgument("array: the lists are nested more than " + std::to_string(max_rank) +
                            " deep.");
    }
  }

  /// False if there is an array among them.
  bool collect(nb::handle item, std::size_t depth = 0) {
    if (!is_list_or_tuple(item)) return collect_leaf(item, depth);
    if (depth == shape_.size() && !numbers_.empty()) refuse_ragged();
    if (depth == shape_.size()) return false;
    // The length is read each time, because getting a buffer can run code that changes the list.
    for (std::int64_t i = 0;; ++i) {
      if (PySequence_Fast_GET_SIZE(item.ptr()) != shape_[depth]) refuse_ragged();
      if (i == shape_[depth]) return true;
      if (!collect(nb::borrow(PySequence_Fast_GET_ITEM(item.ptr(), i)), depth + 1)) return false;
    }
  }

  [[nodiscard]] Array array(std::optional<Dtype> wanted) const {
    const Dtype dtype = wanted.value_or(numbers_.empty() ? Dtype::Float32 : dtype_);
    return Array::from_writer(shape_, dtype, [&](void* data) {
      auto* next = static_cast<char*>(data);
      for (const Scalar number : numbers_) {
        const std::uint64_t bits = number.cast(dtype).bits();
        std::memcpy(next, &bits, size_of(dtype));
        next += size_of(dtype);
      }
    });
  }

 private:
  bool collect_leaf(nb::handle item, std::size_t depth) {
    std::optional<Scalar> number = read_number(item);
    Dtype dtype = Dtype::Bool;
    if (number) {
      dtype = ArrayOrScalar(*number).dtype();
      // Beside a smaller integer, one that needs uint64 would promote to float32.
      if (dtype == Dtype::UInt64 && is_integer(dtype_) && !any_negative_) dtype_ = dtype;
      any_negative_ = any_negative_ || (is_integer(dtype) && number->as<double>() < 0);
      if (dtype_ == Dtype::UInt64 && is_integer(dtype) && !any_negative_) dtype = dtype_;
    } else {
      if (as_array(item) != nullptr || PyObject_CheckBuffer(item.ptr()) == 0) return false;
      const ForeignBuffer buffer(item);
      if (!buffer.shape().empty()) return false;
      dtype = buffer.default_dtype();
      number = buffer.item();
    }
    if (depth != shape_.size()) refuse_ragged();
    if (dtype != dtype_) dtype_ = promote_types(dtype_, dtype);
    numbers_.push_back(*number);
    return true;
  }

  Shape shape_;
  std::vector<Scalar> numbers_;
  Dtype dtype_ = Dtype::Bool;
  bool any_negative_ = false;
};

Array convert(nb::handle object, std::optional<Dtype> dtype, std::size_t depth);

Array from_lists(nb::handle lists, std::optional<Dtype> dtype, std::size_t depth) {
  NestedNumbers::check_depth(depth);
  if (NestedNumbers numbers(lists); numbers.collect(lists)) return numbers.array(dtype);
  std::vector<Array> parts;
  for (const nb::handle item : nb::tuple(lists)) {
    parts.push_back(convert(item, dtype, depth + 1));
    if (parts.back().shape() != parts.front().shape()) refuse_ragged();
  }
  return stack(parts);
}

Array convert(nb::handle object, std::optional<Dtype> dtype, std::size_t depth) {
  if (is_list_or_tuple(object)) return from_lists(object, dtype, depth);
  if (const Array* array = as_array(object)) return astype(*array, dtype.value_or(array->dtype()));
  if (const std::optional<Scalar> number = read_number(object)) return array_of(*number, dtype);
  return copy_of_buffer(object, dtype);
}

}  // namespace

std::optional<Scalar> read_number(nb::handle object) {
  PyObject* raw = object.ptr();
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyLong_Check(raw)) return read_integer(raw);
  if (PyFloat_Check(raw)) return PyFloat_AS_DOUBLE(raw);
  if (!PyComplex_Check(raw)) return std::nullopt;
  return std::complex(static_cast<float>(PyComplex_RealAsDouble(raw)),
                      static_cast<float>(PyComplex_ImagAsDouble(raw)));
}

Array array_of(Scalar number, std::optional<Dtype> dtype) {
  return Array(number.cast(dtype ? *dtype : ArrayOrScalar(number).dtype()));
}

Array copy_of_buffer(nb::handle object, std::optional<Dtype> dtype) {
  if (is_array_like(object)) {
    const nb::object given = call_python(object.attr("__mlx_array__"));
    const Array* array = as_array(given);
    if (array == nullptr) refuse_type(given);
    return astype(*array, dtype.value_or(array->dtype()));
  }
  const bool has_buffer = PyObject_CheckBuffer(object.ptr()) != 0;
  if (dlpack::is_offered_by(object) && (!has_buffer || !gives_buffer(object)))
    return dlpack::take(object, dtype, true);
  if (!has_buffer && !nb::hasattr(object, "__array__")) refuse_type(object);
  const ForeignBuffer buffer(has_buffer ? nb::borrow(object)
                                        : call_python(object.attr("__array__")));
  return buffer.copy(dtype.value_or(buffer.default_dtype()));
}

bool offers_elements(nb::handle object) {
  return PyObject_CheckBuffer(object.ptr()) != 0 || is_array_like(object) ||
         dlpack::is_offered_by(object) || nb::hasattr(object.type(), "__array__");
}

bool is_array_like(nb::handle object) { return nb::hasattr(object, "__mlx_array__"); }

Array as_an_array(nb::handle object, std::optional<Dtype> dtype, std::optional<bool> copy) {
  const Array* array = as_array(object);
  const bool is_host_buffer = copy != false && gives_buffer(object);
  if (array == nullptr && !is_host_buffer && dlpack::is_offered_by(object))
    return dlpack::take(object, dtype, copy);
  if (copy == false && (array == nullptr || array->dtype() != dtype.value_or(array->dtype())))
    throw InvalidArgument("asarray: this conversion needs a copy, but copy is False.");
  return copy == true ? ferrule::copy(to_array(object, dtype)) : to_array(object, dtype);
}

Array to_array(nb::handle object, std::optional<Dtype> dtype) { return convert(object, dtype, 0); }

}  // namespace ferrule::python
