// Diagonals, grids and windows.
#include "ferrule/ops/matrices.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

void def_window(nb::module_& m, const char* name, decltype(&hanning) op, const char* doc) {
  m.def(
      name, [op](std::int64_t length, StreamArgument s) { return op(length, s); }, "M"_a,
      nb::kw_only(), stream_keyword(), doc);
}

nb::tuple grids(const nb::args& arrays, bool sparse, const std::string& indexing,
                StreamArgument s) {
  if (indexing != "xy" && indexing != "ij")
    throw InvalidArgument("meshgrid: the indexing is 'xy' or 'ij', not '" + indexing + "'.");
  return nb::tuple(nb::cast(meshgrid(
      to_arrays(arrays), sparse, indexing == "xy" ? GridOrder::Cartesian : GridOrder::Matrix, s)));
}

}  // namespace

void bind_matrices(nb::module_& m) {
  def_with_method(
      m, "diagonal",
      [](const Array& a, std::int64_t offset, int first, int second, StreamArgument s) {
        return diagonal(a, offset, first, second, s);
      },
      "offset"_a = 0, "axis1"_a = 0, "axis2"_a = 1, stream_keyword(),
      "The elements at (i, i + offset) of two axes, along a new last axis.");
  def_with_method(
      m, "diag", [](const Array& a, std::int64_t k, StreamArgument s) { return diag(a, k, s); },
      "k"_a = 0, nb::kw_only(), stream_keyword(),
      "Diagonal `k` of a matrix, or the square matrix that has a vector on that diagonal.");
  m.def(
      "trace",
      [](const Array& a, std::int64_t offset, int first, int second, std::optional<Dtype> dtype,
         StreamArgument s) { return trace(a, offset, first, second, dtype, s); },
      "a"_a, "offset"_a = 0, "axis1"_a = 0, "axis2"_a = 1, "dtype"_a = nb::none(), nb::kw_only(),
      stream_keyword(), "The sum of a diagonal.");
  m.def(
      "matrix_transpose", [](const Array& a, StreamArgument s) { return matrix_transpose(a, s); },
      "a"_a, nb::kw_only(), stream_keyword(), "Swaps the last two axes.");
  m.def(
      "kron", [](const Array& a, const Array& b, StreamArgument s) { return kron(a, b, s); }, "a"_a,
      "b"_a, nb::kw_only(), stream_keyword(),
      "The Kronecker product: a copy of `b` for each element of `a`, scaled by it.");
  m.def(
      "vecdot",
      [](const Array& a, const Array& b, int axis, StreamArgument s) {
        return vecdot(a, b, axis, s);
      },
      "a"_a, "b"_a, "axis"_a = -1, nb::kw_only(), stream_keyword(),
      "The sum of conjugate(a) * b along an axis.");
  m.def("meshgrid", &grids, "arrays"_a, "sparse"_a = false, "indexing"_a = "xy", stream_keyword(),
        "Lays each array along an axis of its own; 'xy' swaps the first two. Unless `sparse`, they "
        "are broadcast.");
  def_window(m, "bartlett", bartlett, "A triangular window of length M.");
  def_window(m, "blackman", blackman, "Blackman's window of length M.");
  def_window(m, "hamming", hamming, "Hamming's window of length M.");
  def_window(m, "hanning", hanning, "Hann's window of length M.");
}

}  // namespace ferrule::python
