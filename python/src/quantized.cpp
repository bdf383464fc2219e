// Numbers in few bits.
#include "ferrule/ops/quantized.h"

#include <nanobind/stl/string.h>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

QuantizationMode mode_named(const std::string& name) {
  if (name == "affine") return QuantizationMode::Affine;
  if (name == "mxfp4") return QuantizationMode::Mxfp4;
  if (name == "mxfp8") return QuantizationMode::Mxfp8;
  if (name == "nvfp4") return QuantizationMode::Nvfp4;
  throw InvalidArgument("The mode of quantisation is 'affine', 'mxfp4', 'mxfp8' or 'nvfp4', not '" +
                        name + "'.");
}

}  // namespace

void bind_quantized(nb::module_& m) {
  m.def(
      "to_fp8", [](const Array& a, StreamArgument s) { return to_fp8(a, s); }, "x"_a, nb::kw_only(),
      stream_keyword(), "The nearest E4M3 float, as uint8. It saturates at 448.");
  m.def(
      "from_fp8",
      [](const Array& a, Dtype dtype, StreamArgument s) { return from_fp8(a, dtype, s); }, "x"_a,
      "dtype"_a = Dtype::BFloat16, nb::kw_only(), stream_keyword(),
      "The values of E4M3 floats that are stored as uint8.");
  m.def(
      "dequantize",
      [](const Array& w, const Array& scales, const std::optional<Array>& biases,
         std::optional<int> group_size, std::optional<int> bits, const std::string& mode,
         const std::optional<Array>& global_scale, std::optional<Dtype> dtype, StreamArgument s) {
        return dequantize({w, scales, biases, global_scale}, {mode_named(mode), group_size, bits},
                          dtype, s);
      },
      "w"_a, "scales"_a, "biases"_a = nb::none(), "group_size"_a = nb::none(),
      "bits"_a = nb::none(), "mode"_a = "affine", "global_scale"_a = nb::none(),
      "dtype"_a = nb::none(), nb::kw_only(), stream_keyword(),
      "The values of packed codes, whose groups along the last axis each have a scale.");
}

}  // namespace ferrule::python
