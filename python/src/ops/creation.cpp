// The functions that make arrays.
#include "ferrule/ops/creation.h"

#include "array/from_python.h"
#include "bindings.h"

namespace ferrule::python {
namespace {

using OptionalDtype = std::optional<Dtype>;

Dtype or_float32(OptionalDtype dtype) { return dtype.value_or(Dtype::Float32); }

/// Also NumPy's scalars and arrays of one element.
Scalar to_number(nb::handle object) {
  if (const std::optional<Scalar> number = read_number(object)) return *number;
  if (nb::hasattr(object, "item")) {
    if (const std::optional<Scalar> number = read_number(call_python(object.attr("item"))))
      return *number;
  }
  return to_integer(object);
}

Array range(nb::handle start, nb::handle stop, nb::handle step, OptionalDtype dtype,
            StreamArgument s) {
  if (stop.is_none()) std::swap(start, stop);
  if (stop.is_none()) throw nb::type_error("arange: give at least the stop.");
  return arange(start.is_none() ? 0 : to_number(start), to_number(stop),
                step.is_none() ? 1 : to_number(step), dtype, s);
}

void def_filled(nb::module_& m, const char* name, decltype(&zeros) op, const char* doc) {
  m.def(
      name,
      [op](ShapeArgument shape, OptionalDtype dtype, StreamArgument s) {
        return op(shape, or_float32(dtype), s);
      },
      "shape"_a, "dtype"_a.none() = Dtype::Float32, nb::kw_only(), stream_keyword(), doc);
}

void def_like(nb::module_& m, const char* name, decltype(&zeros_like) op, const char* doc) {
  m.def(
      name, [op](const Array& a, OptionalDtype dtype, StreamArgument s) { return op(a, dtype, s); },
      "a"_a, "dtype"_a = nb::none(), nb::kw_only(), stream_keyword(), doc);
}

void def_matrix(nb::module_& m, const char* name, decltype(&eye) op, const char* doc) {
  m.def(
      name,
      [op](std::int64_t rows, std::optional<std::int64_t> columns, std::int64_t k,
           OptionalDtype dtype,
           StreamArgument s) { return op(rows, columns, k, or_float32(dtype), s); },
      "n"_a, "m"_a = nb::none(), "k"_a = 0, "dtype"_a.none() = Dtype::Float32, nb::kw_only(),
      stream_keyword(), doc);
}

void def_triangle(nb::module_& m, const char* name, decltype(&tril) op, const char* doc) {
  m.def(
      name, [op](const Array& a, std::int64_t k, StreamArgument s) { return op(a, k, s); }, "x"_a,
      "k"_a = 0, nb::kw_only(), stream_keyword(), doc);
}

}  // namespace

void bind_creation(nb::module_& m) {
  def_filled(m, "zeros", zeros, "An array of zeros.");
  def_filled(m, "ones", ones, "An array of ones.");
  def_filled(m, "empty", empty, "The same as `zeros`: no array has undefined elements.");
  def_like(m, "zeros_like", zeros_like, "Zeros with the shape, and by default the dtype, of `a`.");
  def_like(m, "ones_like", ones_like, "Ones with the shape, and by default the dtype, of `a`.");
  def_like(m, "empty_like", empty_like, "The same as `zeros_like`.");
  m.def(
      "full",
      [](ShapeArgument shape, OperandArgument value, OptionalDtype dtype, StreamArgument s) {
        return full(shape, Operand(value.object), dtype, s);
      },
      "shape"_a, "vals"_a, "dtype"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "`vals` broadcast to `shape`. The dtype is by default that of `vals`.");
  m.def(
      "full_like",
      [](const Array& a, OperandArgument value, OptionalDtype dtype, StreamArgument s) {
        return full_like(a, Operand(value.object), dtype, s);
      },
      "a"_a, "vals"_a, "dtype"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "`vals` with the shape, and by default the dtype, of `a`.");

  m.def("arange", &range, "start"_a.none(), "stop"_a.none(), "step"_a = nb::none(),
        "dtype"_a = nb::none(), nb::kw_only(), stream_keyword(),
        "start, start + step, ... short of `stop`. A single bound is the stop.\n\n"
        "The dtype is by default float32 if any argument is a float, and otherwise int32, or int64 "
        "if that is needed.");
  m.def(
      "arange",
      [](nb::handle stop, nb::handle step, OptionalDtype dtype, StreamArgument s) {
        return range(nb::none(), stop, step, dtype, s);
      },
      "stop"_a, "step"_a = nb::none(), "dtype"_a = nb::none(), nb::kw_only(), stream_keyword());
  m.def(
      "linspace",
      [](double start, double stop, std::int64_t count, bool endpoint, OptionalDtype dtype,
         StreamArgument s) { return linspace(start, stop, count, endpoint, or_float32(dtype), s); },
      "start"_a, "stop"_a, "num"_a = 50, "endpoint"_a = true, "dtype"_a.none() = Dtype::Float32,
      stream_keyword(),
      "`num` evenly spaced values from `start`. With `endpoint`, the last is `stop`.");

  def_matrix(m, "eye", eye,
             "An n by m matrix with ones on the diagonal that is `k` above the main one.");
  def_matrix(m, "tri", tri, "An n by m matrix with ones on and below diagonal `k`.");
  m.def(
      "identity",
      [](std::int64_t rows, OptionalDtype dtype, StreamArgument s) {
        return identity(rows, or_float32(dtype), s);
      },
      "n"_a, "dtype"_a.none() = Dtype::Float32, nb::kw_only(), stream_keyword(),
      "The n by n identity matrix.");
  def_triangle(m, "tril", tril, "`x` with zeros above diagonal `k` of its last two axes.");
  def_triangle(m, "triu", triu, "`x` with zeros below diagonal `k` of its last two axes.");
}

}  // namespace ferrule::python
