// Convolutions.
#include "ferrule/ops/convolutions.h"

#include <nanobind/stl/string.h>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

void require_rank(const std::string& name, const Array& input, int rank) {
  if (input.ndim() == rank + 2) return;
  throw InvalidArgument(name + ": the input has shape " + to_string(input.shape()) +
                        ", but needs " + std::to_string(rank) +
                        " spatial axes between its batch and its channels.");
}

void def_rank(nb::module_& m, int rank) {
  const std::string name = "conv" + std::to_string(rank) + "d";
  m.def(
      name.c_str(),
      [=](const Array& input, const Array& weights, ShapeArgument stride, ShapeArgument padding,
          ShapeArgument dilation, std::int64_t groups, StreamArgument s) {
        require_rank(name, input, rank);
        return conv_general(input, weights, {stride, padding, padding, dilation, {1}, groups}, s);
      },
      "input"_a, "weight"_a, "stride"_a = 1, "padding"_a = 0, "dilation"_a = 1, "groups"_a = 1,
      nb::kw_only(), stream_keyword(),
      "Slides weights of shape (filters, taps..., channels / groups) over an input of shape "
      "(batch, sizes..., channels), without flipping them.");
  const std::string transposed = "conv_transpose" + name.substr(4);
  m.def(
      transposed.c_str(),
      [=](const Array& input, const Array& weights, ShapeArgument stride, ShapeArgument padding,
          ShapeArgument dilation, ShapeArgument output_padding, std::int64_t groups,
          StreamArgument s) {
        require_rank(transposed, input, rank);
        return conv_transpose(input, weights, {stride, padding, dilation, output_padding, groups},
                              s);
      },
      "input"_a, "weight"_a, "stride"_a = 1, "padding"_a = 0, "dilation"_a = 1,
      "output_padding"_a = 0, "groups"_a = 1, nb::kw_only(), stream_keyword(),
      "Spreads each element of the input over a window of the result, by weights of shape "
      "(filters, taps..., channels / groups).");
}

Array general(const Array& input, const Array& weights, ShapeArgument stride, nb::handle padding,
              ShapeArgument kernel_dilation, ShapeArgument input_dilation, std::int64_t groups,
              bool flip, StreamArgument s) {
  const bool has_two_ends =
      is_list_or_tuple(padding) && nb::len(padding) == 2 && is_list_or_tuple(padding[0]);
  const auto end = [&](int side) -> Shape {
    return ShapeArgument{has_two_ends ? nb::object(padding[side]) : nb::borrow(padding)};
  };
  return conv_general(input, weights,
                      {stride, end(0), end(1), kernel_dilation, input_dilation, groups, flip}, s);
}

Array convolve_vectors(const Array& a, const Array& v, const std::string& mode, StreamArgument s) {
  if (mode != "full" && mode != "same" && mode != "valid")
    throw InvalidArgument("convolve: the mode is 'full', 'same' or 'valid', not '" + mode + "'.");
  using enum ConvolveMode;
  return convolve(a, v, mode == "full" ? Full : mode == "same" ? Same : Valid, s);
}

}  // namespace

void bind_convolutions(nb::module_& m) {
  for (const int rank : {1, 2, 3}) def_rank(m, rank);
  m.def("conv_general", &general, "input"_a, "weight"_a, "stride"_a = 1, "padding"_a = 0,
        "kernel_dilation"_a = 1, "input_dilation"_a = 1, "groups"_a = 1, "flip"_a = false,
        nb::kw_only(), stream_keyword(),
        "A convolution over one to three axes, with the channels last. The padding may be two "
        "lists, for before and after, and may be negative.");
  m.def("convolve", &convolve_vectors, "a"_a, "v"_a, "mode"_a = "full", nb::kw_only(),
        stream_keyword(),
        "The convolution of two vectors: all of it, its middle ('same'), or where they overlap "
        "wholly ('valid').");
}

}  // namespace ferrule::python
