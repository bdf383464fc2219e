// Scans, sorting and searching.
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "ferrule/error.h"
#include "ferrule/ops/elementwise.h"
#include "ferrule/ops/scans.h"
#include "ferrule/ops/sorting.h"

namespace ferrule::python {
namespace {

using Axis = std::optional<int>;

void def_scan(nb::module_& m, const char* name, decltype(&cummax) op, const char* doc) {
  def_with_method(
      m, name,
      [op](const Array& a, Axis axis, bool reverse, bool inclusive, StreamArgument s) {
        return op(a, {axis, reverse, inclusive}, s);
      },
      "axis"_a = nb::none(), nb::kw_only(), "reverse"_a = false, "inclusive"_a = true,
      stream_keyword(), doc);
}

void def_scan_with_dtype(nb::module_& m, const char* name, decltype(&cumsum) op, const char* doc) {
  def_with_method(
      m, name,
      [op](const Array& a, Axis axis, bool reverse, bool inclusive, std::optional<Dtype> dtype,
           StreamArgument s) {
        return op(astype(a, dtype.value_or(a.dtype()), s), {axis, reverse, inclusive}, s);
      },
      "axis"_a = nb::none(), nb::kw_only(), "reverse"_a = false, "inclusive"_a = true,
      "dtype"_a = nb::none(), stream_keyword(), doc);
}

void def_sort(nb::module_& m, const char* name, decltype(&sort) op, const char* doc) {
  m.def(
      name, [op](const Array& a, Axis axis, StreamArgument s) { return op(a, axis, s); }, "a"_a,
      "axis"_a.none() = -1, nb::kw_only(), stream_keyword(), doc);
}

void def_selection(nb::module_& m, const char* name, decltype(&topk) op, const char* parameter,
                   const char* doc) {
  m.def(
      name,
      [op](const Array& a, std::int64_t k, Axis axis, StreamArgument s) {
        return op(a, k, axis, s);
      },
      "a"_a, nb::arg(parameter), "axis"_a.none() = -1, nb::kw_only(), stream_keyword(), doc);
}

Array search(const Array& sorted, OperandArgument values, const std::string& side,
             StreamArgument s) {
  if (side != "left" && side != "right")
    throw InvalidArgument("searchsorted: the side is 'left' or 'right', not '" + side + "'.");
  return searchsorted(sorted, values.array(), side == "left" ? Side::Left : Side::Right, s);
}

}  // namespace

void bind_ordering(nb::module_& m) {
  def_scan_with_dtype(m, "cumsum", cumsum,
                      "Running sums along an axis, or of the flat array. Small integers keep their "
                      "dtype, and wrap.");
  def_scan_with_dtype(m, "cumprod", cumprod,
                      "Running products along an axis, or of the flat array.");
  def_alias(m, "cumulative_sum", "cumsum");
  def_alias(m, "cumulative_prod", "cumprod");
  def_scan(m, "cummax", cummax, "The largest element so far along an axis. NaN wins.");
  def_scan(m, "cummin", cummin, "The smallest element so far along an axis. NaN wins.");
  def_scan(m, "logcumsumexp", logcumsumexp, "log(cumsum(exp(a))), without overflow.");
  m.def(
      "diff",
      [](const Array& a, int order, int axis, StreamArgument s) { return diff(a, order, axis, s); },
      "a"_a, "n"_a = 1, "axis"_a = -1, nb::kw_only(), stream_keyword(),
      "Each element minus the one before it, `n` times over.");

  def_sort(m, "sort", sort, "In rising order along an axis, with NaN last. The sort is stable.");
  def_sort(m, "argsort", argsort, "The uint32 indices that `sort` takes the elements from.");
  def_selection(m, "partition", partition, "kth",
                "Puts element `kth` where a sort would, with none larger before it and none "
                "smaller after it.");
  def_selection(m, "argpartition", argpartition, "kth",
                "The uint32 indices that `partition` takes the elements from.");
  def_selection(m, "topk", topk, "k",
                "The `k` largest elements along an axis, in no promised order.");
  m.def(
      "median",
      [](const Array& a, AxesArgument axes, bool keepdims, StreamArgument s) {
        return median(a, axes, keepdims, s);
      },
      "a"_a, "axis"_a = nb::none(), "keepdims"_a = false, nb::kw_only(), stream_keyword(),
      "The middle element over axes, or the mean of the middle two. NaN wins.");
  m.def(
      "searchsorted", &search, "sorted_sequence"_a, "values"_a, "side"_a = "left", nb::kw_only(),
      stream_keyword(),
      "Where each value would go into a sorted vector: on that side of the elements equal to it.");
}

}  // namespace ferrule::python
