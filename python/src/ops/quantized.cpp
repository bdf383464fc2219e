// Numbers in few bits.
#include "ferrule/ops/quantized.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "ferrule/error.h"
#include "ferrule/ops.h"

namespace ferrule::python {
namespace {

QuantizationMode mode_named(const std::string& name) {
  if (name == "affine") return QuantizationMode::Affine;
  if (name == "mxfp4") return QuantizationMode::Mxfp4;
  if (name == "mxfp8") return QuantizationMode::Mxfp8;
  if (name == "nvfp4") return QuantizationMode::Nvfp4;
  throw InvalidArgument("The mode of quantization is 'affine', 'mxfp4', 'mxfp8' or 'nvfp4', not '" +
                        name + "'.");
}

using OptionalArray = std::optional<Array>;
using OptionalInt = std::optional<int>;

Contraction contraction_for(bool transpose) {
  return transpose ? Contraction::AlongGroups : Contraction::AcrossGroups;
}

/// `w` is codes if there are scales, and is otherwise quantized here.
Array both_quantized(const Array& x, const Array& w, const OptionalArray& scales,
                     const MatrixIndices& indices, const Quantization& quantization,
                     const OptionalArray& x_scale, const OptionalArray& w_scale,
                     StreamOrDevice where) {
  if (quantization.mode == QuantizationMode::Affine)
    throw InvalidArgument("qqmm: the mode is 'nvfp4', 'mxfp4' or 'mxfp8', not 'affine'.");
  if (!scales && w.dtype() == Dtype::UInt32)
    throw InvalidArgument("qqmm: w is packed, so it needs its scales.");
  // With a global scale, 16 bits do not hold the quantized values.
  const Dtype dtype = scales ? x.dtype() : promote_types(x.dtype(), w.dtype());
  if ((x_scale || (w_scale && !scales)) && is_half(dtype)) {
    const auto widened = [&](const Array& a) { return astype(a, Dtype::Float32, where); };
    return astype(both_quantized(widened(x), scales ? w : widened(w), scales, indices, quantization,
                                 x_scale, w_scale, where),
                  dtype, where);
  }
  const Array rounded = fake_quantize(x, quantization, x_scale, where);
  if (scales)
    return gather_qmm(rounded, {w, *scales, {}, w_scale}, indices, quantization,
                      Contraction::AlongGroups, where);
  return gather_mm(rounded, matrix_transpose(fake_quantize(w, quantization, w_scale, where), where),
                   indices.left, indices.right, where);
}

void bind_quantized_products(nb::module_& m) {
  const auto none = [](const char* name) { return nb::arg(name) = nb::none(); };
  m.def(
      "quantized_matmul",
      [](const Array& x, const Array& w, const Array& scales, const OptionalArray& biases,
         bool transpose, OptionalInt group_size, OptionalInt bits, const std::string& mode,
         StreamArgument s) {
        return quantized_matmul(x, {w, scales, biases}, {mode_named(mode), group_size, bits},
                                contraction_for(transpose), s);
      },
      "x"_a, "w"_a, "scales"_a, none("biases"), "transpose"_a = true, none("group_size"),
      none("bits"), "mode"_a = "affine", nb::kw_only(), stream_keyword(),
      "x @ w.T, or without `transpose` x @ w, for weights that `quantize` has packed.");
  m.def(
      "gather_qmm",
      [](const Array& x, const Array& w, const Array& scales, const OptionalArray& biases,
         const OptionalArray& left, const OptionalArray& right, bool transpose,
         OptionalInt group_size, OptionalInt bits, const std::string& mode,
         const OptionalArray& global_scale, bool /*sorted*/, StreamArgument s) {
        return gather_qmm(x, {w, scales, biases, global_scale}, {left, right},
                          {mode_named(mode), group_size, bits}, contraction_for(transpose), s);
      },
      "x"_a, "w"_a, "scales"_a, none("biases"), none("lhs_indices"), none("rhs_indices"),
      "transpose"_a = true, none("group_size"), none("bits"), "mode"_a = "affine",
      none("global_scale"), nb::kw_only(), "sorted_indices"_a = false, stream_keyword(),
      "`quantized_matmul` of the matrices that the indices pick, as in `gather_mm`.");
  m.def(
      "qqmm",
      [](const Array& x, const Array& w, const OptionalArray& scales, OptionalInt group_size,
         OptionalInt bits, const std::string& mode, const OptionalArray& x_scale,
         const OptionalArray& w_scale, StreamArgument s) {
        return both_quantized(x, w, scales, {}, {mode_named(mode), group_size, bits}, x_scale,
                              w_scale, s);
      },
      "x"_a, "w"_a, none("scales"), none("group_size"), none("bits"), "mode"_a = "nvfp4",
      none("global_scale_x"), none("global_scale_w"), nb::kw_only(), stream_keyword(),
      "x @ w.T with both rounded to a float mode. `w` is packed already if there are "
      "`scales`.\n\nGradients pass straight through the rounding.");
  m.def(
      "gather_qqmm",
      [](const Array& x, const Array& w, const OptionalArray& scales, const OptionalArray& left,
         const OptionalArray& right, OptionalInt group_size, OptionalInt bits,
         const std::string& mode, const OptionalArray& x_scale, const OptionalArray& w_scale,
         bool /*sorted*/, StreamArgument s) {
        return both_quantized(x, w, scales, {left, right}, {mode_named(mode), group_size, bits},
                              x_scale, w_scale, s);
      },
      "x"_a, "w"_a, none("scales"), none("lhs_indices"), none("rhs_indices"), none("group_size"),
      none("bits"), "mode"_a = "nvfp4", none("global_scale_x"), none("global_scale_w"),
      nb::kw_only(), "sorted_indices"_a = false, stream_keyword(),
      "`qqmm` of the matrices that the indices pick, as in `gather_mm`.");
}

}  // namespace

void bind_quantized(nb::module_& m) {
  bind_quantized_products(m);
  m.def(
      "quantize",
      [](const Array& w, OptionalInt group_size, OptionalInt bits, const std::string& mode,
         const OptionalArray& global_scale, StreamArgument s) {
        const QuantizedArray result =
            quantize(w, {mode_named(mode), group_size, bits}, global_scale, s);
        std::vector<Array> parts{result.codes, result.scales};
        if (result.biases) parts.push_back(*result.biases);
        return parts;
      },
      "w"_a, "group_size"_a = nb::none(), "bits"_a = nb::none(), "mode"_a = "affine", nb::kw_only(),
      "global_scale"_a = nb::none(), stream_keyword(),
      "Packs groups along the last axis into codes and scales, and for 'affine' biases too.\n\n"
      "'affine' has 2 to 6 or 8 bits (4) in groups of 32, 64 or 128 (64). 'mxfp4' and 'mxfp8' have "
      "groups of 32, and 'nvfp4' of 16.");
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
