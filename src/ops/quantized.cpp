#include "ferrule/ops/quantized.h"

#include <limits>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

constexpr double largest_e4m3 = 448;
constexpr double largest_e2m1 = 6;

/// float32, from the codes of a float with a sign bit and no infinities.
Array small_floats(const Array& codes, int exponent_bits, int fraction_bits) {
  const int sign = 1 << (exponent_bits + fraction_bits);
  const Array size = astype(codes, Dtype::Int32) & (sign - 1);
  const Array shift = maximum((size >> fraction_bits) - 1, 0);
  const int units_in_one = 1 << ((1 << (exponent_bits - 1)) - 2 + fraction_bits);
  const Array value = ((size - (shift << fraction_bits)) << shift) * (1.0 / units_in_one);
  return where((codes & sign) != 0, -value, value);
}

Array from_e4m3(const Array& codes) {
  return where((codes & 0x7f) == 0x7f, std::numeric_limits<float>::quiet_NaN(),
               small_floats(codes, 4, 3));
}

struct Format {
  int group_size;
  int bits;
};

Format checked_format(std::string_view op, const Quantization& quantization) {
  using enum QuantizationMode;
  const QuantizationMode mode = quantization.mode;
  const Format usual{mode == Affine ? 64 : mode == Nvfp4 ? 16 : 32, mode == Mxfp8 ? 8 : 4};
  const Format format{quantization.group_size.value_or(usual.group_size),
                      quantization.bits.value_or(usual.bits)};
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

void check_parts(std::string_view op, const QuantizedArray& w, QuantizationMode mode,
                 Format format) {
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
  if (mode == QuantizationMode::Affine) {
    if (!w.biases || !is_floating(promote_types(w.scales.dtype(), w.biases->dtype())))
      refuse(op, "affine codes need floating scales and biases.");
  } else if (w.biases || w.scales.dtype() != Dtype::UInt8) {
    refuse(op, "this mode takes uint8 scales and no biases.");
  }
  if (w.global_scale && (mode != QuantizationMode::Nvfp4 || w.global_scale->size() != 1))
    refuse(op, "a global scale is one number, and only for nvfp4.");
}

/// With an axis for the groups and one for their elements.
Array unpacked(const QuantizedArray& w, Format format) {
  Shape shape = w.scales.shape();
  shape.push_back(format.group_size);
  const std::uint32_t mask = (1U << format.bits) - 1;
  if (32 % format.bits == 0)
    return reshape(expand_dims(w.codes, -1) >> arange(0, 32, format.bits, Dtype::UInt32) & mask,
                   shape);
  // A code may straddle two words. A shift by 32 gives 0.
  const Array words =
      unflatten(w.codes, -1, {w.scales.shape(-1), format.group_size * format.bits / 32});
  const Array start = arange(0, format.group_size * format.bits, format.bits, Dtype::UInt32);
  return (take(words, start >> 5, -1) >> (start & 31) | take(words, (start >> 5) + 1, -1)
                                                            << (32 - (start & 31))) &
         mask;
}

Array group_scales(const QuantizedArray& w, QuantizationMode mode) {
  if (mode == QuantizationMode::Affine) return astype(w.scales, working_dtype(w.scales.dtype()));
  if (mode != QuantizationMode::Nvfp4) {
    const Array bits = astype(w.scales, Dtype::UInt32) << 23;
    return view(where(bits == 0, 1U << 22, bits), Dtype::Float32);
  }
  Array scales = from_e4m3(w.scales);
  if (w.global_scale) scales *= reshape(*w.global_scale, {}) / (largest_e4m3 * largest_e2m1);
  return scales;
}

}  // namespace

Array to_fp8(const Array& a, StreamOrDevice stream) {
  const DeviceScope scope(stream);
  if (!is_floating(a.dtype()))
    refuse("to_fp8", "it needs real floats, not {}.", name_of(a.dtype()));
  const Array x = astype(a, Dtype::Float32);
  const Array units = minimum(abs(x), largest_e4m3) * 512;
  // A logarithm that rounds across a power of two leads to the same code.
  const Array shift = maximum(astype(log2(units), Dtype::Int32), 3) - 3;
  const Array size = astype(round(units / (1 << shift)), Dtype::Int32) + shift * 8;
  return astype(where(isnan(x), 0x7f, size) | (view(x, Dtype::Int32) >> 24 & 0x80), Dtype::UInt8);
}

Array from_fp8(const Array& codes, Dtype dtype, StreamOrDevice where) {
  const DeviceScope scope(where);
  if (codes.dtype() != Dtype::UInt8 || !is_floating(dtype))
    refuse("from_fp8", "it turns uint8 into real floats, not {} into {}.", name_of(codes.dtype()),
           name_of(dtype));
  return astype(from_e4m3(codes), dtype);
}

Array dequantize(const QuantizedArray& w, const Quantization& quantization,
                 std::optional<Dtype> dtype, StreamOrDevice where) {
  constexpr std::string_view op = "dequantize";
  const DeviceScope scope(where);
  const Format format = checked_format(op, quantization);
  check_parts(op, w, quantization.mode, format);
  if (!dtype)
    dtype = w.biases ? promote_types(w.scales.dtype(), w.biases->dtype()) : Dtype::BFloat16;
  if (!is_floating(*dtype)) refuse(op, "the result must be a real float, not {}.", name_of(*dtype));
  const Array codes = unpacked(w, format);
  const Array scales = expand_dims(group_scales(w, quantization.mode), -1);
  const Array values =
      w.biases ? codes * scales + expand_dims(*w.biases, -1)
               : (format.bits == 8 ? from_e4m3(codes) : small_floats(codes, 2, 1)) * scales;
  return flatten(astype(values, *dtype), -2);
}

}  // namespace ferrule
