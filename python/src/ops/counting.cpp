// The functions whose results have a size that depends on the values.
#include "ferrule/ops/counting.h"

#include <nanobind/stl/vector.h>

#include "array/from_python.h"
#include "bindings.h"

namespace ferrule::python {
namespace {

// Each copies its handles, as another thread may point them elsewhere while it waits.

nb::tuple places(OperandArgument given, StreamArgument s) {
  return nb::tuple(nb::cast(call_without_gil(nonzero, given.array(), StreamOrDevice(s))));
}

nb::object distinct(OperandArgument given, std::optional<std::int64_t> size, bool index,
                    bool inverse, bool counts, OperandArgument fill, StreamArgument s) {
  std::optional<Array> filler;
  const Array a = given.array();
  if (!fill.object.is_none()) filler = to_array(fill.object, a.dtype());
  const Unique found = call_without_gil(
      unique, a, size, filler ? std::optional<ArrayOrScalar>(*filler) : std::nullopt,
      StreamOrDevice(s));
  std::vector<Array> results{found.values};
  if (index) results.push_back(found.index);
  if (inverse) results.push_back(found.inverse);
  if (counts) results.push_back(found.counts);
  return results.size() == 1 ? nb::cast(found.values) : nb::tuple(nb::cast(results));
}

}  // namespace

void bind_counting(nb::module_& m) {
  m.def("nonzero", &places, "a"_a, nb::kw_only(), stream_keyword(),
        "For each axis, the indices of the elements that are not zero. It evaluates their count.");
  m.def("unique", &distinct, "a"_a, "size"_a = nb::none(), "return_index"_a = false,
        "return_inverse"_a = false, "return_counts"_a = false, "fill_value"_a = nb::none(),
        nb::kw_only(), stream_keyword(),
        "The distinct elements in order; on request also where each first occurs, where each "
        "element is among them, and their counts.\n\n"
        "It evaluates their number, unless `size` gives one. Then the largest are dropped, or "
        "`fill_value` is added with a count of 0.");
  m.def(
      "bincount",
      [](OperandArgument a, const std::optional<Array>& weights, std::int64_t least,
         StreamArgument s) {
        return call_without_gil(bincount, a.array(), weights, least, StreamOrDevice(s));
      },
      "x"_a, "weights"_a = nb::none(), "minlength"_a = 0, nb::kw_only(), stream_keyword(),
      "How often each integer from 0 on occurs in a vector, or the sums of their weights. It "
      "evaluates the largest.");
}

}  // namespace ferrule::python
