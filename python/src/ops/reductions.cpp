// The reductions. `axis` is an integer, several, or None for all.
#include "ferrule/ops/reductions.h"

#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

void def_reduction(nb::module_& m, const char* name, decltype(&sum) op, const char* doc) {
  def_with_method(
      m, name,
      [op](const Array& a, AxesArgument axes, bool keepdims, StreamArgument s) {
        return op(a, axes, keepdims, s);
      },
      "axis"_a = nb::none(), "keepdims"_a = false, nb::kw_only(), stream_keyword(), doc);
}

void def_place(nb::module_& m, const char* name, decltype(&argmax) op, const char* doc) {
  def_with_method(
      m, name,
      [op](const Array& a, std::optional<int> axis, bool keepdims, StreamArgument s) {
        return op(a, axis, keepdims, s);
      },
      "axis"_a = nb::none(), "keepdims"_a = false, nb::kw_only(), stream_keyword(), doc);
}

void def_spread(nb::module_& m, const char* name, decltype(&var) op, const char* doc) {
  def_with_method(
      m, name,
      [op, name](const Array& a, AxesArgument axes, bool keepdims, std::int64_t ddof,
                 std::optional<std::int64_t> correction, StreamArgument s) {
        if (correction && ddof != 0)
          throw InvalidArgument(std::string(name) + ": give ddof or correction, not both.");
        return op(a, axes, keepdims, correction.value_or(ddof), s);
      },
      "axis"_a = nb::none(), "keepdims"_a = false, "ddof"_a = 0, nb::kw_only(),
      "correction"_a = nb::none(), stream_keyword(), doc);
}

}  // namespace

void bind_reductions(nb::module_& m) {
  def_reduction(m, "sum", sum, "The sum over axes. Bool and small integers widen to 32 bits.");
  def_reduction(m, "prod", prod,
                "The product over axes. Bool and small integers widen to 32 bits.");
  def_reduction(m, "max", max, "The largest element over axes. NaN wins.");
  def_reduction(m, "min", min, "The smallest element over axes. NaN wins.");
  def_reduction(m, "all", all, "Whether no element is zero, over axes.");
  def_reduction(m, "any", any, "Whether some element is not zero, over axes.");
  def_reduction(m, "mean", mean, "The mean over axes; float32 for integers.");
  def_reduction(m, "logsumexp", logsumexp, "log(sum(exp(a))) over axes, without overflow.");
  def_place(
      m, "argmax", argmax,
      "The first place of the largest element or of a NaN, along an axis or in the flat array.");
  def_place(
      m, "argmin", argmin,
      "The first place of the smallest element or of a NaN, along an axis or in the flat array.");
  m.def(
      "count_nonzero",
      [](const Array& a, AxesArgument axes, bool keepdims, StreamArgument s) {
        return count_nonzero(a, axes, keepdims, s);
      },
      "a"_a, "axis"_a = nb::none(), nb::kw_only(), "keepdims"_a = false, stream_keyword(),
      "How many elements are not zero, over axes, as int32.");
  m.def(
      "minmax",
      [](const Array& a, AxesArgument axes, bool keepdims, StreamArgument s) {
        return minmax(a, axes, keepdims, s);
      },
      "a"_a, "axis"_a = nb::none(), "keepdims"_a = false, nb::kw_only(), stream_keyword(),
      "`min` and `max`, as a pair.");
  def_spread(m, "var", var,
             "The variance over axes: the sum of squared deviations over (count - ddof).");
  def_spread(m, "std", ferrule::std, "The standard deviation over axes: the square root of `var`.");
  m.def(
      "softmax",
      [](const Array& a, AxesArgument axes, bool /*precise*/, StreamArgument s) {
        return softmax(a, axes, s);
      },
      "a"_a, "axis"_a = nb::none(), nb::kw_only(), "precise"_a = false, stream_keyword(),
      "exp(a) / sum(exp(a)) over axes, by default all of them.\n\n"
      "16-bit floats are computed in float32, whatever `precise` is.");
}

}  // namespace ferrule::python
