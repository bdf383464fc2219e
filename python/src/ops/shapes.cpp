// The functions that rearrange elements.
#include "ferrule/ops/shapes.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

/// `a.reshape(2, 3)` and `a.reshape((2, 3))` mean the same.
nb::handle unpacked(const nb::args& arguments) {
  return arguments.size() == 1 ? PyTuple_GET_ITEM(arguments.ptr(), 0) : arguments.ptr();
}

PadWidth read_pad_width(nb::handle object) {
  const Shape pair = ShapeArgument{object};
  if (pair.empty() || pair.size() > 2) {
    throw InvalidArgument("pad: a width is one integer or a pair (before, after), not " +
                          to_string(pair) + ".");
  }
  return {pair.front(), pair.back()};
}

std::vector<PadWidth> read_pad_widths(nb::handle object) {
  if (is_one_integer(object) || (nb::len(object) > 0 && is_one_integer(object[0])))
    return {read_pad_width(object)};
  std::vector<PadWidth> widths;
  for (const nb::handle item : object) widths.push_back(read_pad_width(item));
  return widths;
}

void def_at_least(nb::module_& m, const char* name, decltype(&atleast_1d) op, const char* doc) {
  m.def(
      name,
      [op](const nb::args& objects, StreamArgument s) {
        std::vector<Array> arrays = to_arrays(objects);
        for (Array& a : arrays) a = op(a, s);
        return arrays.size() == 1 ? nb::cast(arrays.front()) : nb::cast(arrays);
      },
      "arys"_a, stream_keyword(), doc);
}

void bind_reshaping(nb::module_& m) {
  def_at_least(m, "atleast_1d", atleast_1d,
               "Each array with one axis or more; a list for several.");
  def_at_least(m, "atleast_2d", atleast_2d,
               "Each array with two axes or more: a vector becomes a row.");
  def_at_least(m, "atleast_3d", atleast_3d,
               "Each array with three axes or more: a vector of n becomes (1, n, 1).");
  const char* reshape_doc = "The same elements in another shape, of which one size may be -1.";
  m.def(
      "reshape",
      [](const Array& a, ShapeArgument shape, StreamArgument s) { return reshape(a, shape, s); },
      "a"_a, "shape"_a, nb::kw_only(), stream_keyword(), reshape_doc);
  def_method(
      "reshape",
      [](const Array& a, const nb::args& shape, StreamArgument s) {
        return reshape(a, ShapeArgument{unpacked(shape)}, s);
      },
      "shape"_a, stream_keyword(), reshape_doc);
  def_with_method(
      m, "flatten",
      [](const Array& a, int first, int last, StreamArgument s) {
        return flatten(a, first, last, s);
      },
      "start_axis"_a = 0, "end_axis"_a = -1, nb::kw_only(), stream_keyword(),
      "Merges the axes from `start_axis` to `end_axis`, both included.");
  m.def(
      "unflatten",
      [](const Array& a, int axis, ShapeArgument sizes, StreamArgument s) {
        return unflatten(a, axis, sizes, s);
      },
      "a"_a, "axis"_a, "shape"_a, nb::kw_only(), stream_keyword(),
      "Splits an axis into several, of which one size may be -1.");
  def_with_method(
      m, "squeeze",
      [](const Array& a, AxesArgument axes, StreamArgument s) { return squeeze(a, axes, s); },
      "axis"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "Drops axes of size 1: by default, all of them.");
  m.def(
      "expand_dims",
      [](const Array& a, AxesArgument axes, StreamArgument s) {
        return expand_dims(a, axes.axes(), s);
      },
      "a"_a, "axis"_a, nb::kw_only(), stream_keyword(),
      "Adds axes of size 1, at these places of the result.");
  m.def(
      "contiguous",
      [](const Array& a, bool allow_column_major, StreamArgument s) {
        return contiguous(a, allow_column_major, s);
      },
      "a"_a, "allow_col_major"_a = false, nb::kw_only(), stream_keyword(),
      "`a` laid out densely and row-major, by a copy if it is not so already.");
}

void bind_reordering(nb::module_& m) {
  const char* transpose_doc = "Puts the axes in another order: by default, reversed.";
  m.def(
      "transpose",
      [](const Array& a, AxesArgument order, StreamArgument s) { return transpose(a, order, s); },
      "a"_a, "axes"_a = nb::none(), nb::kw_only(), stream_keyword(), transpose_doc);
  def_alias(m, "permute_dims", "transpose");
  def_method(
      "transpose",
      [](const Array& a, const nb::args& order, StreamArgument s) {
        return transpose(a, AxesArgument{order.empty() ? Py_None : unpacked(order)}, s);
      },
      "axes"_a, stream_keyword(), transpose_doc);
  def_property(
      "T", [](const Array& a) { return transpose(a); }, "The array with its axes reversed.");
  def_with_method(
      m, "swapaxes",
      [](const Array& a, int first, int second, StreamArgument s) {
        return swapaxes(a, first, second, s);
      },
      "axis1"_a, "axis2"_a, nb::kw_only(), stream_keyword(), "Exchanges two axes.");
  def_with_method(
      m, "moveaxis",
      [](const Array& a, int from, int to, StreamArgument s) { return moveaxis(a, from, to, s); },
      "source"_a, "destination"_a, nb::kw_only(), stream_keyword(),
      "Moves one axis, and keeps the order of the others.");
  m.def(
      "flip", [](const Array& a, AxesArgument axes, StreamArgument s) { return flip(a, axes, s); },
      "a"_a, "axis"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "Reverses the elements along axes: by default, all of them.");
}

void bind_broadcasting(nb::module_& m) {
  m.def(
      "broadcast_to",
      [](OperandArgument a, ShapeArgument shape, StreamArgument s) {
        return broadcast_to(a.array(), shape, s);
      },
      "a"_a, "shape"_a, nb::kw_only(), stream_keyword(),
      "A view of `a` that repeats it to fill `shape`.");
  m.def(
      "broadcast_arrays",
      [](const nb::args& arguments, StreamArgument s) {
        std::vector<Array> arrays;
        for (const nb::handle argument : arguments)
          arrays.push_back(OperandArgument{argument}.array());
        return nb::typed<nb::tuple, Array, nb::ellipsis>(
            nb::tuple(nb::cast(broadcast_arrays(arrays, s))));
      },
      "arrays"_a, stream_keyword(), "Views of the arrays that all have their common shape.");
  m.def(
      "broadcast_shapes",
      [](const nb::args& shapes) {
        if (shapes.empty()) throw InvalidArgument("broadcast_shapes: give at least one shape.");
        Shape common;
        for (const nb::handle shape : shapes)
          common = broadcast_shapes(common, ShapeArgument{shape});
        return nb::typed<nb::tuple, int, nb::ellipsis>(to_tuple(common));
      },
      "The shape to which all of these broadcast.");
}

void bind_joining(nb::module_& m) {
  m.def(
      "concatenate",
      [](const std::vector<Array>& arrays, std::optional<int> axis, StreamArgument s) {
        return concatenate(arrays, axis, s);
      },
      "arrays"_a, "axis"_a.none() = 0, nb::kw_only(), stream_keyword(),
      "Joins arrays along an axis that they have. With None they are flattened first.");
  def_alias(m, "concat", "concatenate");
  m.def(
      "stack",
      [](const std::vector<Array>& arrays, std::optional<int> axis, StreamArgument s) {
        return stack(arrays, axis.value_or(0), s);
      },
      "arrays"_a, "axis"_a.none() = 0, nb::kw_only(), stream_keyword(),
      "Joins arrays of one shape along a new axis.");
  def_with_method(
      m, "split",
      [](const Array& a, ShapeArgument cuts, int axis, StreamArgument s) {
        return is_one_integer(cuts.object) ? split(a, to_integer(cuts.object), axis, s)
                                           : split_at(a, cuts.integers(), axis, s);
      },
      "indices_or_sections"_a, "axis"_a = 0, nb::kw_only(), stream_keyword(),
      "Cuts an axis into a number of equal parts, or before each of a list of places.");
  m.def(
      "unstack",
      [](const Array& x, int axis, StreamArgument s) {
        return nb::tuple(nb::cast(unstack(x, axis, s)));
      },
      "x"_a, nb::kw_only(), "axis"_a = 0, stream_keyword(), "The arrays that lie along an axis.");
  m.def(
      "roll",
      [](const Array& a, ShapeArgument shift, AxesArgument axes, StreamArgument s) {
        return roll(a, shift.integers(), axes, s);
      },
      "a"_a, "shift"_a, "axis"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "Moves elements on along axes, and around their ends; by default in the flat array.");
  m.def(
      "repeat",
      [](const Array& a, std::int64_t count, std::optional<int> axis, StreamArgument s) {
        return repeat(a, count, axis, s);
      },
      "array"_a, "repeats"_a, "axis"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "Repeats each element along an axis, or of the flat array.");
  m.def(
      "tile",
      [](const Array& a, ShapeArgument counts, StreamArgument s) { return tile(a, counts, s); },
      "a"_a, "reps"_a, nb::kw_only(), stream_keyword(),
      "Repeats the whole array. The counts are matched to the last axes.");
  m.def(
      "pad",
      [](const Array& a, nb::handle widths, const std::string& mode, OperandArgument value,
         StreamArgument s) {
        return pad(a, read_pad_widths(widths), read_pad_mode(mode), Operand(value.object), s);
      },
      "a"_a, "pad_width"_a, "mode"_a = "constant", "constant_values"_a = 0, nb::kw_only(),
      stream_keyword(),
      "Extends the axes by an integer, a pair (before, after), or a list with a pair for each.\n\n"
      "The mode is 'constant', 'edge', 'reflect' or 'symmetric', as in NumPy.");
}

}  // namespace

PadMode read_pad_mode(const std::string& name) {
  if (name == "constant") return PadMode::Constant;
  if (name == "edge") return PadMode::Edge;
  if (name == "reflect") return PadMode::Reflect;
  if (name == "symmetric") return PadMode::Symmetric;
  throw InvalidArgument("pad: the mode '" + name +
                        "' is unknown. Use 'constant', 'edge', 'reflect' or 'symmetric'.");
}

void bind_shapes(nb::module_& m) {
  def_with_method(
      m, "view",
      [](OperandArgument a, Dtype dtype, StreamArgument s) { return view(a.array(), dtype, s); },
      "dtype"_a, nb::kw_only(), stream_keyword(),
      "The same bytes as another dtype. If its size differs, the last axis grows or shrinks.");
  m.def(
      "as_strided",
      [](const Array& a, ShapeArgument sizes, ShapeArgument strides, std::int64_t offset,
         StreamArgument s) {
        const Shape shape = sizes.object.is_none() ? a.shape() : Shape(sizes);
        return as_strided(a, shape,
                          strides.object.is_none() ? contiguous_strides(shape) : strides.integers(),
                          offset, s);
      },
      "a"_a, "shape"_a = nb::none(), "strides"_a = nb::none(), "offset"_a = 0, nb::kw_only(),
      stream_keyword(),
      "The elements at `offset` plus multiples of `strides` in the flat array, which must all "
      "exist.");
  def_property(
      "mT", [](const Array& a) { return swapaxes(a, -1, -2); }, "With the last two axes swapped.");
  bind_reshaping(m);
  bind_reordering(m);
  bind_broadcasting(m);
  bind_joining(m);
}

}  // namespace ferrule::python
