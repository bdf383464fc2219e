#include "ops/quantized/formats.h"

#include "ops/checks.h"

namespace ferrule::detail {

QuantizedFormat checked_format(std::string_view op, const Quantization& quantization) {
  using enum QuantizationMode;
  const QuantizationMode mode = quantization.mode;
  const QuantizedFormat usual{.coding = static_cast<Coding>(mode),
                              .bits = mode == Mxfp8 ? 8 : 4,
                              .group_size = mode == Affine  ? 64
                                            : mode == Nvfp4 ? 16
                                                            : 32};
  const QuantizedFormat format{usual.coding, quantization.bits.value_or(usual.bits),
                               quantization.group_size.value_or(usual.group_size)};
  if (mode != Affine && (format.group_size != usual.group_size || format.bits != usual.bits)) {
    refuse(op, "this mode has groups of {} and {} bits, not {} and {}.", usual.group_size,
           usual.bits, format.group_size, format.bits);
  }
  if (mode == Affine &&
      (!contains({32, 64, 128}, format.group_size) || !contains({2, 3, 4, 5, 6, 8}, format.bits))) {
    refuse(op,
           "affine codes come in groups of 32, 64 or 128, with 2 to 6 or 8 bits, not {} and {}.",
           format.group_size, format.bits);
  }
  return format;
}

void check_parts(std::string_view op, const QuantizedArray& w, QuantizedFormat format) {
  if (w.codes.dtype() != Dtype::UInt32 || w.codes.ndim() < 2) {
    refuse(op, "the codes must be uint32 with two axes or more, not {} of shape {}.",
           name_of(w.codes.dtype()), w.codes.shape());
  }
  Shape groups = w.codes.shape();
  const std::int64_t group_words = format.group_size * format.bits / 32;
  groups.back() /= group_words;
  if (w.codes.shape(-1) % group_words != 0 || w.scales.shape() != groups ||
      (w.biases && w.biases->shape() != groups)) {
    refuse(op,
           "codes of shape {}, with {} bits in groups of {}, do not match scales of shape {} and "
           "biases of shape {}.",
           w.codes.shape(), format.bits, format.group_size, w.scales.shape(),
           w.biases ? w.biases->shape() : Shape{});
  }
  if (format.has_biases()) {
    if (!w.biases || !is_floating(promote_types(w.scales.dtype(), w.biases->dtype())))
      refuse(op, "affine codes need floating scales and biases.");
  } else if (w.biases || w.scales.dtype() != Dtype::UInt8) {
    refuse(op, "this mode takes uint8 scales and no biases.");
  }
  if (w.global_scale && (format.coding != Coding::Nvfp4 || w.global_scale->size() != 1))
    refuse(op, "a global scale is one number, and only for nvfp4.");
}

}  // namespace ferrule::detail
